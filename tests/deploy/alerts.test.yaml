# For `promtool test rules`.
rule_files: [../../conf/chart/files/alerts.yaml]
tests:
  - name: a watch that is renewed each minute is well, and a silent one is not
    interval: 1m
    input_series:
      - {series: 'afterpod_watch_age_seconds{watch="pods"}', values: "0 60 0 60 0 60 0 60"}
      - {series: 'afterpod_watch_age_seconds{watch="events"}', values: "0+60x7"}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 6m
        exp_samples:
          - labels: 'ALERTS{alertname="AfterpodWatchStale",alertstate="firing",severity="critical",watch="events"}'
            value: 1

  - name: the first drop of a reason counts, and so does a later one, but not expiry or an old one
    interval: 1m
    input_series:
      - {series: 'afterpod_drops_total{reason="first"}', values: "_x55 1x10"}
      - {series: 'afterpod_drops_total{reason="again"}', values: "1x55 2x10"}
      - {series: 'afterpod_drops_total{reason="old"}', values: "3x65"}
      - {series: 'afterpod_drops_total{reason="max-size"}', values: "0+1x65"}
    promql_expr_test:
      - expr: count by (alertname, reason) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="AfterpodDropping",reason="first"}', value: 1}
          - {labels: '{alertname="AfterpodDropping",reason="again"}', value: 1}

  - name: a disk that is filling, and not one that is low but steady
    interval: 1m
    input_series:
      - {series: 'afterpod_disk_free_bytes{instance="filling"}', values: "9000000000-50000000x100"}
      - {series: 'afterpod_disk_free_bytes{instance="steady"}', values: "2000000000x100"}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - {labels: '{alertname="AfterpodDiskFilling",instance="filling"}', value: 1}

  - name: a burst of failed workloads, also as a series' first value, and not a few or successes
    interval: 1m
    input_series:
      - {series: 'afterpod_finished_workloads_total{namespace="a",cause="error"}', values: "_x55 12x10"}
      - {series: 'afterpod_finished_workloads_total{namespace="b",cause="error"}', values: "50x55 70x10"}
      - {series: 'afterpod_finished_workloads_total{namespace="c",cause="error"}', values: "50x55 52x10"}
      - {series: 'afterpod_finished_workloads_total{namespace="d",cause="succeeded"}', values: "0+9x65"}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="AfterpodWorkloadsFailing",namespace="a"}', value: 1}
          - {labels: '{alertname="AfterpodWorkloadsFailing",namespace="b"}', value: 1}

  - name: logs that last much less than their maximum age, and not a little less
    interval: 1m
    input_series:
      - {series: 'afterpod_retention_ratio{instance="short"}', values: "0.1x20"}
      - {series: 'afterpod_retention_ratio{instance="nearly"}', values: "0.8x20"}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="AfterpodRetentionShort",instance="short"}', value: 1}

  - name: each failure has one alert
    interval: 1m
    input_series:
      - {series: 'afterpod_failing{part="space"}', values: "1x20"}
      - {series: 'afterpod_failing{part="emit"}', values: "1x20"}
      - {series: 'afterpod_failing{part="archive"}', values: "1 0x19"}
      - {series: 'afterpod_failing{part="the watch of pods"}', values: "1x20"}
      - {series: 'up{job="afterpod"}', values: "0x20"}
      - {series: 'up{job="other"}', values: "0x20"}
    promql_expr_test:
      - expr: count by (alertname, part, job) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples:
          - {labels: '{alertname="AfterpodCannotWrite",part="space"}', value: 1}
          - {labels: '{alertname="AfterpodPartFailing",part="emit"}', value: 1}
          - {labels: '{alertname="AfterpodDown",job="afterpod"}', value: 1}
