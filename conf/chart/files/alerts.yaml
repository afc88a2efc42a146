# Prometheus alert rules. List this file under `rule_files`, or set metrics.prometheusRule.
groups:
  - name: afterpod
    rules:
      - alert: AfterpodWatchStale
        # A healthy watch is renewed every minute, and the API server keeps five minutes of history.
        expr: afterpod_watch_age_seconds > 180
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} receives nothing on its watch of {{ $labels.watch }}"
          description: Endings are being missed. `afterpod doctor` checks connection and permissions.

      - alert: AfterpodDropping
        # A reason's series appears at its first drop, which increase() alone would not see.
        # Expiry by --max-size is normal for a full archive.
        expr: >-
          increase(afterpod_drops_total{reason!="max-size"}[15m]) > 0
          or (afterpod_drops_total{reason!="max-size"} > 0
              unless last_over_time(afterpod_drops_total[1h] offset 15m))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} dropped or refused something: {{ $labels.reason }}"
          description: Its own log says what, and the archive has a `gap` record for lost lines.

      - alert: AfterpodCannotWrite
        expr: afterpod_failing{part=~"archive|space"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} accepts no logs: its disk is full or failing"
          description: Senders wait until their buffers fill. Free some space, or grow the volume.

      - alert: AfterpodDiskFilling
        # Above 10 GiB the trend is usually a new archive growing towards --max-size.
        expr: >-
          predict_linear(afterpod_disk_free_bytes[1h], 6 * 3600) < 0
          and afterpod_disk_free_bytes < 10 * 1024 ^ 3
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} will be full within six hours"
          description: Logs will then be deleted early. Grow the volume, or lower --max-size.

      - alert: AfterpodRetentionShort
        expr: afterpod_retention_ratio < 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps logs for less than half of --max-age"
          description: It deletes them for lack of room. `afterpod usage` shows what takes it.

      - alert: AfterpodPartFailing
        expr: afterpod_failing{part!~"archive|space|the watch of .*"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a failing component: {{ $labels.part }}"
          description: Its /healthz and its own log say why.

      - alert: AfterpodWorkloadsFailing
        # An example, about your jobs and not about afterpod. A series appears with its first
        # count, which increase() alone would not see.
        expr: >-
          sum by (namespace, exported_namespace, cause) (
            afterpod_finished_workloads_total{cause!~"succeeded|deleted"}
              unless last_over_time(afterpod_finished_workloads_total[1h] offset 30m)
            or increase(afterpod_finished_workloads_total{cause!~"succeeded|deleted"}[30m])
          ) >= 10
        labels: {severity: info}
        annotations:
          # An operator's own `namespace` label renames that of the metric.
          summary: >-
            Many workloads in {{ or $labels.exported_namespace $labels.namespace }} ended with
            {{ $labels.cause }}
          description: "`afterpod ls --failed --since 30m` groups them by their error."

      - alert: AfterpodDown
        # No other rule can fire for a process that does not answer.
        expr: up{job=~".*afterpod.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          description: Pods that are created and deleted meanwhile are not archived.
