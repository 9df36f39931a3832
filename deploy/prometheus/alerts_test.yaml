# Each alert has series that must set it off, beside similar ones that must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: KL that jumps, not KL that is high, tiny or offset by negative steps
    interval: 1m
    input_series:
      - {series: 'lossd_kl_sum_total{run="jumps", sign="positive"}', values: 0+20x60 1700+500x20}
      - {series: 'lossd_kl_sum_total{run="jumps", sign="negative"}', values: 0x81}
      - {series: 'lossd_kl_weight_total{run="jumps"}', values: 0+1000x81}
      - {series: 'lossd_kl_sum_total{run="high", sign="positive"}', values: 0+500x81}
      - {series: 'lossd_kl_sum_total{run="high", sign="negative"}', values: 0x81}
      - {series: 'lossd_kl_weight_total{run="high"}', values: 0+1000x81}
      - {series: 'lossd_kl_sum_total{run="tiny", sign="positive"}', values: 0+1x60 80+20x20}
      - {series: 'lossd_kl_sum_total{run="tiny", sign="negative"}', values: 0x81}
      - {series: 'lossd_kl_weight_total{run="tiny"}', values: 0+1000x81}
      - {series: 'lossd_kl_sum_total{run="noisy", sign="positive"}', values: 0+20x60 1700+500x20}
      - {series: 'lossd_kl_sum_total{run="noisy", sign="negative"}', values: 0x60 480+480x20}
      - {series: 'lossd_kl_weight_total{run="noisy"}', values: 0+1000x81}
    alert_rule_test:
      - {eval_time: 60m, alertname: LossdKlSpike}
      - eval_time: 67m
        alertname: LossdKlSpike
        exp_alerts:
          - exp_labels: {run: jumps, severity: warning}
            exp_annotations: {summary: "KL of run jumps is 0.5, over 5 times its median of the last hour"}

  - name: the clip ratio is weighted by tokens over servers
    interval: 1m
    input_series:
      - {series: 'lossd_clip_ratio_sum_total{run="high", instance="a"}', values: 0+300x30}
      - {series: 'lossd_clip_ratio_weight_total{run="high", instance="a"}', values: 0+1000x30}
      - {series: 'lossd_clip_ratio_sum_total{run="fine", instance="a"}', values: 0+9x30}
      - {series: 'lossd_clip_ratio_weight_total{run="fine", instance="a"}', values: 0+10x30}
      - {series: 'lossd_clip_ratio_sum_total{run="fine", instance="b"}', values: 0+10x30}
      - {series: 'lossd_clip_ratio_weight_total{run="fine", instance="b"}', values: 0+1000x30}
    alert_rule_test:
      - {eval_time: 5m, alertname: LossdClipRatioHigh}
      - eval_time: 20m
        alertname: LossdClipRatioHigh
        exp_alerts:
          - exp_labels: {run: high, severity: warning}
            exp_annotations: {summary: Run high clips 30% of its tokens}

  - name: one non-finite step, also a run's very first, but not an old one after a gap in scrapes
    interval: 1m
    input_series:
      - {series: 'lossd_non_finite_total{run="later"}', values: 0x29 1x30}
      - {series: 'lossd_non_finite_total{run="first"}', values: _x30 1x30}
      - {series: 'lossd_non_finite_total{run="gap"}', values: 1x10 _x18 1x30}
      - {series: 'lossd_non_finite_total{run="clean"}', values: 0x60}
    alert_rule_test:
      - eval_time: 32m
        alertname: LossdNonFiniteLoss
        exp_alerts:
          - exp_labels: {run: later, severity: critical}
            exp_annotations: {summary: Run later has had a NaN or infinite result}
          - exp_labels: {run: first, severity: critical}
            exp_annotations: {summary: Run first has had a NaN or infinite result}
      - {eval_time: 45m, alertname: LossdNonFiniteLoss}

  - name: a new ratio outlier, not an old one
    interval: 1m
    input_series:
      - {series: 'lossd_ratio_outliers_total{run="new"}', values: 0x29 1x30}
      - {series: 'lossd_ratio_outliers_total{run="old"}', values: 0x4 1x55}
    alert_rule_test:
      - eval_time: 32m
        alertname: LossdRatioOutlier
        exp_alerts:
          - exp_labels: {run: new, severity: warning}
            exp_annotations: {summary: Run new has had an importance ratio above 1000 or below 0.001; lossd status names the token}

  - name: entropy that collapses, not entropy that was always low or falls from ln V
    interval: 1m
    input_series:
      - {series: 'lossd_entropy_sum_total{run="collapses", sign="positive"}', values: 0+800x20 16050+50x20}
      - {series: 'lossd_entropy_sum_total{run="collapses", sign="negative"}', values: 0x41}
      - {series: 'lossd_entropy_weight_total{run="collapses"}', values: 0+1000x41}
      - {series: 'lossd_entropy_sum_total{run="low", sign="positive"}', values: 0+50x41}
      - {series: 'lossd_entropy_sum_total{run="low", sign="negative"}', values: 0x41}
      - {series: 'lossd_entropy_weight_total{run="low"}', values: 0+1000x41}
      - {series: 'lossd_entropy_sum_total{run="pretrains", sign="positive"}', values: 0+11000x20 222000+2000x20}
      - {series: 'lossd_entropy_sum_total{run="pretrains", sign="negative"}', values: 0x41}
      - {series: 'lossd_entropy_weight_total{run="pretrains"}', values: 0+1000x41}
    alert_rule_test:
      - {eval_time: 20m, alertname: LossdEntropyCollapse}
      - eval_time: 30m
        alertname: LossdEntropyCollapse
        exp_alerts:
          - exp_labels: {run: collapses, severity: warning}
            exp_annotations: {summary: "Entropy of run collapses is 0.05, under a quarter of its peak of the last 6 hours"}

  - name: a sampler that disagrees, not one that only rounds otherwise
    interval: 1m
    input_series:
      - {series: 'lossd_sampler_mismatch_sum_total{run="stale", sign="positive"}', values: 0+400x10}
      - {series: 'lossd_sampler_mismatch_weight_total{run="stale"}', values: 0+1000x10}
      - {series: 'lossd_sampler_mismatch_sum_total{run="rounds", sign="positive"}', values: 0+20x10}
      - {series: 'lossd_sampler_mismatch_weight_total{run="rounds"}', values: 0+1000x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: LossdSamplerMismatch
        exp_alerts:
          - exp_labels: {run: stale, severity: warning}
            exp_annotations: {summary: Trainer and sampler of run stale differ by 0.4 nats a token}

  - name: failures, not cancellations
    interval: 1m
    input_series:
      - {series: 'lossd_requests_total{instance="a", method="Forward", code="OK"}', values: 0+90x20}
      - {series: 'lossd_requests_total{instance="a", method="Forward", code="INTERNAL"}', values: 0+10x20}
      - {series: 'lossd_requests_total{instance="a", method="GetStatus", code="OK"}', values: 0+900x20}
      - {series: 'lossd_requests_total{instance="b", method="Forward", code="OK"}', values: 0+50x20}
      - {series: 'lossd_requests_total{instance="b", method="Forward", code="CANCELLED"}', values: 0+50x20}
      - {series: 'lossd_requests_total{instance="b", method="Forward", code="INTERNAL"}', values: 0+1x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: LossdErrors}
      - eval_time: 10m
        alertname: LossdErrors
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: 10% of the calls to a fail}

  - name: saturation needs both a busy device and a queue
    interval: 1m
    input_series:
      - {series: 'lossd_busy_seconds_total{instance="full"}', values: 0+59x30}
      - {series: 'lossd_queue_depth{instance="full"}', values: 4x30}
      - {series: 'lossd_busy_seconds_total{instance="keeps-up"}', values: 0+59x30}
      - {series: 'lossd_queue_depth{instance="keeps-up"}', values: 0x30}
      - {series: 'lossd_busy_seconds_total{instance="bursts"}', values: 0+20x30}
      - {series: 'lossd_queue_depth{instance="bursts"}', values: 4x30}
    alert_rule_test:
      - {eval_time: 10m, alertname: LossdSaturated}
      - eval_time: 20m
        alertname: LossdSaturated
        exp_alerts:
          - exp_labels: {instance: full, severity: warning}
            exp_annotations: {summary: Calls are queueing for the device of full}

  - name: a failed rank, a server that is gone, and too many runs
    interval: 1m
    input_series:
      - {series: 'lossd_rank_up{instance="a", rank="0", device="cuda:0"}', values: 1x4 0x5}
      - {series: 'up{job="lossd", instance="a"}', values: 1x10}
      - {series: 'up{job="lossd", instance="b"}', values: 1x4 0x5}
      - {series: 'up{job="other", instance="c"}', values: 0x10}
      - {series: 'lossd_dropped_steps_total{instance="a"}', values: 0x4 7x5}
    alert_rule_test:
      - {eval_time: 4m, alertname: LossdRankDown}
      - {eval_time: 4m, alertname: LossdTooManyRuns}
      - {eval_time: 5m, alertname: LossdDown}
      - eval_time: 5m
        alertname: LossdRankDown
        exp_alerts:
          - exp_labels: {instance: a, rank: "0", device: "cuda:0", severity: critical}
            exp_annotations: {summary: "cuda:0 of a has failed"}
      - eval_time: 7m
        alertname: LossdDown
        exp_alerts:
          - exp_labels: {job: lossd, instance: b, severity: critical}
            exp_annotations: {summary: b does not answer scrapes}
      - eval_time: 7m
        alertname: LossdTooManyRuns
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: Some runs on a get no metrics; raise --max-runs}

  - name: refused connections, and files that stay bad, but not ones that are mended soon
    interval: 1m
    input_series:
      - {series: 'lossd_refused_connections_total{instance="a"}', values: 0x4 3x5}
      - {series: 'lossd_refused_connections_total{instance="b"}', values: 9x10}
      - {series: 'lossd_credentials_rejected{instance="a", files="tokens"}', values: 0 1x9}
      - {series: 'lossd_credentials_rejected{instance="a", files="certificates"}', values: 0x5 1 1 0x2}
    alert_rule_test:
      - {eval_time: 4m, alertname: LossdRefusingConnections}
      - eval_time: 7m
        alertname: LossdRefusingConnections
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: a is at its limit on open files}
      - eval_time: 7m
        alertname: LossdCredentialsRejected
        exp_alerts:
          - exp_labels: {instance: a, files: tokens, severity: warning}
            exp_annotations: {summary: a cannot use its new tokens}
