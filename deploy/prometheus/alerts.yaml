# The thresholds are starting points: tune them to your runs. Check with
# `promtool test rules alerts_test.yaml`.
groups:
  - name: lossd-training
    rules:
      - record: run:lossd_kl:mean5m
        expr: |
          (
            sum by (run) (rate(lossd_kl_sum_total{sign="positive"}[5m]))
            - sum by (run) (rate(lossd_kl_sum_total{sign="negative"}[5m]))
          ) / (sum by (run) (rate(lossd_kl_weight_total[5m])) > 0)

      # A long window, as generating rollouts can leave many minutes between steps.
      - record: run:lossd_clip_ratio:mean15m
        expr: |
          sum by (run) (rate(lossd_clip_ratio_sum_total[15m]))
          / (sum by (run) (rate(lossd_clip_ratio_weight_total[15m])) > 0)

      - record: run:lossd_entropy:mean5m
        expr: |
          (
            sum by (run) (rate(lossd_entropy_sum_total{sign="positive"}[5m]))
            - sum by (run) (rate(lossd_entropy_sum_total{sign="negative"}[5m]))
          ) / (sum by (run) (rate(lossd_entropy_weight_total[5m])) > 0)

      - record: run:lossd_sampler_mismatch:mean5m
        expr: |
          sum by (run) (rate(lossd_sampler_mismatch_sum_total{sign="positive"}[5m]))
          / (sum by (run) (rate(lossd_sampler_mismatch_weight_total[5m])) > 0)

      # KL starts at 0, so a multiple of its past alone would fire in every run's first hour.
      - alert: LossdKlSpike
        expr: |
          run:lossd_kl:mean5m > 0.05
          and run:lossd_kl:mean5m > 5 * quantile_over_time(0.5, run:lossd_kl:mean5m[1h] offset 5m)
        labels: {severity: warning}
        annotations:
          summary: 'KL of run {{ $labels.run }} is {{ printf "%.2g" $value }}, over 5 times its median of the last hour'

      - alert: LossdClipRatioHigh
        expr: run:lossd_clip_ratio:mean15m > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} clips {{ $value | humanizePercentage }} of its tokens"

      # The second half is for a series that starts above 0, in which increase() sees nothing.
      - alert: LossdNonFiniteLoss
        expr: |
          count by (run) (
            increase(lossd_non_finite_total[10m]) > 0
            or (lossd_non_finite_total > 0 unless last_over_time(lossd_non_finite_total[1h] offset 10m))
          )
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.run }} has had a NaN or infinite result"

      # One token is enough. The two halves are as above.
      - alert: LossdRatioOutlier
        expr: |
          count by (run) (
            increase(lossd_ratio_outliers_total[10m]) > 0
            or (lossd_ratio_outliers_total > 0 unless last_over_time(lossd_ratio_outliers_total[1h] offset 10m))
          )
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} has had an importance ratio above 1000 or below 0.001; lossd status names the token"

      # Some models are always confident, and pretraining starts at ln V, so neither half is enough.
      - alert: LossdEntropyCollapse
        expr: |
          run:lossd_entropy:mean5m < 0.5
          and run:lossd_entropy:mean5m < 0.25 * max_over_time(run:lossd_entropy:mean5m[6h])
        labels: {severity: warning}
        annotations:
          summary: 'Entropy of run {{ $labels.run }} is {{ printf "%.2g" $value }}, under a quarter of its peak of the last 6 hours'

      - alert: LossdSamplerMismatch
        expr: run:lossd_sampler_mismatch:mean5m > 0.1
        labels: {severity: warning}
        annotations:
          summary: 'Trainer and sampler of run {{ $labels.run }} differ by {{ printf "%.2g" $value }} nats a token'

  - name: lossd-service
    rules:
      # Clients cancel calls, and recover from NOT_FOUND by themselves.
      - alert: LossdErrors
        expr: |
          sum by (job, instance) (rate(lossd_requests_total{method!="GetStatus", code!~"OK|CANCELLED|NOT_FOUND"}[5m]))
          / sum by (job, instance) (rate(lossd_requests_total{method!="GetStatus"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.instance }} fail"

      # A busy device is only a problem if calls wait for it.
      - alert: LossdSaturated
        expr: rate(lossd_busy_seconds_total[5m]) > 0.9 and avg_over_time(lossd_queue_depth[5m]) >= 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls are queueing for the device of {{ $labels.instance }}"

      - alert: LossdRankDown
        expr: lossd_rank_up == 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} has failed"

      # A server exits when its device fails, often before the next scrape.
      - alert: LossdDown
        expr: up{job="lossd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: LossdRefusingConnections
        expr: increase(lossd_refused_connections_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is at its limit on open files"

      - alert: LossdCredentialsRejected
        expr: lossd_credentials_rejected == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use its new {{ $labels.files }}"

      - alert: LossdTooManyRuns
        expr: increase(lossd_dropped_steps_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Some runs on {{ $labels.instance }} get no metrics; raise --max-runs"
