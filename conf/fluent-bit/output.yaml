# Sends every container's log to `afterpod run`. output.conf is the same in the classic format.
# docs/fluent.md describes the guarantees, and how to add it to an existing configuration.

service:
  flush: 1
  # Lines are buffered here, on the node, while afterpod is down.
  storage.path: /var/log/afterpod-fluent-bit
  # The pause between retries otherwise grows to 33 minutes.
  scheduler.base: 1
  scheduler.cap: 10

pipeline:
  inputs:
    - name: tail
      # Unlike the links in /var/log/containers, these appear at once and carry the pod's uid.
      path: /var/log/pods/*/*/*.log
      # The * expands to the file's path, which identifies the pod. No kubernetes filter is needed.
      tag: archive.*
      multiline.parser: cri, docker
      # A short-lived pod's log file can be gone in 2 s, and the default is to scan every 60 s.
      # Keep all nine digits: 0.1 means one nanosecond.
      refresh_interval: "0.100000000"
      # Otherwise what was written before Fluent Bit started is skipped.
      read_from_head: true
      # Time to finish a file that kubelet has rotated.
      rotate_wait: 60
      # Offsets survive a restart. The name is checked too, since a new pod's file can reuse an inode.
      db: /var/log/afterpod-fluent-bit/offsets.db
      db.compare_filename: true
      # By default one line over 32 KB stops the reading of its file. Runtimes split lines at 16 KB,
      # but can be told not to.
      buffer_max_size: 8MB
      skip_long_lines: true
      # A memory buffer is lost on exit, and pauses the input when it is full.
      storage.type: filesystem

  outputs:
    - name: forward
      match: archive.*
      host: 127.0.0.1
      port: 24224
      # afterpod acknowledges a chunk once it is on disk, and discards duplicate chunks.
      require_ack_response: true
      # The default is to retry once and then drop the chunk.
      retry_limit: no_limits
      # The default is to wait forever on a connection that has gone silent.
      net.io_timeout: 60s
      # Protects the node's disk in a long outage: beyond this the oldest chunks are dropped.
      storage.total_limit_size: 5G
