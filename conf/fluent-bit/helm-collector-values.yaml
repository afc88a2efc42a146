# Sends every container's log to afterpod, as a release of its own of the fluent-bit-collector chart:
#
#   helm install afterpod-sender fluent/fluent-bit-collector -f helm-collector-values.yaml \
#       --set afterpod.host=HOST
#
# That chart cannot add a second Fluent Bit to its pods. Do not add these values to a release that
# you have, since they would replace its inputs and outputs.

afterpod:
  host: ""  # where `afterpod run` listens
  port: 24224

# The tag identifies the pod, so no access to the API server is needed.
rbac: {create: false}
automountServiceAccountToken: false
tolerations:
  - operator: Exists
storage:
  enabled: true
  hostPath: /var/fluent-bit/afterpod
# With Docker as the runtime, add /var/lib/docker/containers to extraVolumes and extraVolumeMounts.

# output.yaml gives the reason for each setting.
config:
  env:
    AFTERPOD_HOST: '{{ required "set afterpod.host" .Values.afterpod.host }}'
    AFTERPOD_PORT: "{{ .Values.afterpod.port }}"
  service:
    flush: 1
    scheduler.base: 1
    scheduler.cap: 10
  pipeline:
    inputs:
      - name: tail
        path: /var/log/pods/*/*/*.log
        tag: archive.*
        multiline.parser: cri, docker
        refresh_interval: "0.100000000"
        read_from_head: true
        rotate_wait: 60
        db: ${STORAGE_PATH}/offsets.db
        db.compare_filename: true
        buffer_max_size: 8MB
        skip_long_lines: true
        storage.type: filesystem
    outputs:
      - name: forward
        match: archive.*
        host: ${AFTERPOD_HOST}
        port: ${AFTERPOD_PORT}
        require_ack_response: true
        retry_limit: no_limits
        net.io_timeout: 60s
        storage.total_limit_size: 5G
