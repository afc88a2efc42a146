# Adds afterpod to a release of Fluent Bit's Helm chart:
#
#   helm upgrade fluent-bit fluent/fluent-bit -f your-values.yaml -f helm-values.yaml \
#       --set afterpod.host=HOST
#
# It adds a second Fluent Bit to each pod, with its own tail, tag, database and disk buffer, and
# leaves your configuration as it is. In one process, chunks that wait for afterpod would use up
# the tasks that all outputs share, and your `Match *` rules would get each line twice.

afterpod:
  host: ""  # where `afterpod run` listens
  port: 24224

# Helm replaces this whole value: if you have extra containers already, add this one to yours.
extraContainers: |
  - name: afterpod-sender
    image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    command: [/fluent-bit/bin/fluent-bit, --config=/fluent-bit/etc/conf/afterpod.conf]
    securityContext: {{ toJson .Values.securityContext }}
    volumeMounts:
      - {name: config, mountPath: /fluent-bit/etc/conf}
      - {name: varlog, mountPath: /var/log}
      # With Docker as the runtime, the files in /var/log/pods are links into this folder.
      - {name: varlibdockercontainers, mountPath: /var/lib/docker/containers, readOnly: true}

config:
  # Only the fluent-bit-collector chart reads this. It ignores the rest, and would send nothing.
  env:
    WRONG_CHART: '{{ fail "these values are for the fluent-bit chart: use helm-collector-values.yaml" }}'
  extraFiles:
    # output.conf gives the reason for each setting.
    afterpod.conf: |
      [SERVICE]
          Flush                     1
          storage.path              /var/log/afterpod-fluent-bit
          scheduler.base            1
          scheduler.cap             10

      [INPUT]
          Name                      tail
          Path                      /var/log/pods/*/*/*.log
          Tag                       archive.*
          multiline.parser          cri, docker
          Refresh_Interval          0.100000000
          Read_from_Head            On
          Rotate_Wait               60
          DB                        /var/log/afterpod-fluent-bit/offsets.db
          DB.compare_filename       On
          Buffer_Max_Size           8MB
          Skip_Long_Lines           On
          storage.type              filesystem

      [OUTPUT]
          Name                      forward
          Match                     archive.*
          Host                      {{ required "set afterpod.host" .Values.afterpod.host }}
          Port                      {{ .Values.afterpod.port }}
          Require_ack_response      On
          Retry_Limit               no_limits
          net.io_timeout            60s
          storage.total_limit_size  5G
