# Sends container logs through afterpod, which adds each pod's workload and status.
# filter.conf is the same in the classic format. Also run:
#   afterpod filter --listen 127.0.0.1:24225 --emit-to 127.0.0.1:24224 --wait-for-watch 10s
# docs/fluent.md describes the guarantees.

service:
  flush: 1
  storage.path: /var/log/afterpod-fluent-bit
  scheduler.base: 1
  scheduler.cap: 10

pipeline:
  inputs:
    # Replace with your own input. output.yaml explains these settings.
    - name: tail
      path: /var/log/pods/*/*/*.log
      # The * expands to the file's path, which identifies the pod.
      tag: kube.*
      multiline.parser: cri, docker
      refresh_interval: "0.100000000"
      read_from_head: true
      rotate_wait: 60
      db: /var/log/afterpod-fluent-bit/filter-offsets.db
      db.compare_filename: true
      buffer_max_size: 8MB
      skip_long_lines: true
      storage.type: filesystem

    # Back from the filter, as enriched.kube.*. The input role can send to this port too.
    - name: forward
      listen: 127.0.0.1
      port: 24224
      storage.type: filesystem

  outputs:
    # Out to the filter. It must not match enriched.*, or afterpod.* from the input role.
    - name: forward
      match: kube.*
      host: 127.0.0.1
      port: 24225
      # The filter acknowledges a chunk only once the forward input has.
      require_ack_response: true
      retry_limit: no_limits
      net.io_timeout: 90s
      storage.total_limit_size: 5G

    # Replace with your own output.
    - name: stdout
      match_regex: ^(enriched|afterpod)\.
      format: json_lines
