# For `promtool test rules`. In each case, the instance `healthy` must raise no alert.
rule_files: [../prometheus/alerts.yml]

tests:
  - name: down
    interval: 1m
    input_series:
      - series: 'up{job="counterpoint",instance="unreachable"}'
        values: 1 0x10
      - series: 'up{job="counterpoint",instance="unresponsive"}'
        values: 1x10
      - series: 'counterpoint_healthy{job="counterpoint",instance="unresponsive"}'
        values: 1 0x10
      - series: 'up{job="counterpoint",instance="healthy"}'
        values: 1 1 1 1 0 1x6
    alert_rule_test:
      - { eval_time: 2m, alertname: CounterpointDown, exp_alerts: [] }
      - eval_time: 4m
        alertname: CounterpointDown
        exp_alerts:
          - exp_labels: { job: counterpoint, instance: unreachable, severity: critical }
            exp_annotations: &down
              summary: The server is unreachable, or its engine is unresponsive.
          - exp_labels: { job: counterpoint, instance: unresponsive, severity: critical }
            exp_annotations: *down

  - name: saturated
    interval: 1m
    input_series:
      - series: 'counterpoint_num_requests_waiting{job="counterpoint",instance="queueing"}'
        values: 9x20
      - series: 'counterpoint_http_requests_total{job="counterpoint",instance="rejecting",status="429"}'
        values: 0+5x20
      - series: 'counterpoint_num_requests_waiting{job="counterpoint",instance="healthy"}'
        values: 9x7 0 9x12
    alert_rule_test:
      - { eval_time: 5m, alertname: CounterpointSaturated, exp_alerts: [] }
      - eval_time: 15m
        alertname: CounterpointSaturated
        exp_alerts:
          - exp_labels: { job: counterpoint, instance: queueing, severity: warning }
            exp_annotations: &saturated
              summary: Requests are continuously queued or rejected with 429. Add a replica, or enlarge the KV cache if it is full.
          - exp_labels: { job: counterpoint, instance: rejecting, severity: warning }
            exp_annotations: *saturated

  - name: slow
    interval: 1m
    input_series:
      - series: 'counterpoint_time_to_first_token_seconds_bucket{job="counterpoint",instance="high-ttft",le="10.0"}'
        values: 0+90x20
      - series: 'counterpoint_time_to_first_token_seconds_bucket{job="counterpoint",instance="high-ttft",le="30.0"}'
        values: 0+100x20
      - series: 'counterpoint_time_to_first_token_seconds_bucket{job="counterpoint",instance="high-ttft",le="+Inf"}'
        values: 0+100x20
      - series: 'counterpoint_inter_token_latency_seconds_bucket{job="counterpoint",instance="high-itl",le="1.0"}'
        values: 0+90x20
      - series: 'counterpoint_inter_token_latency_seconds_bucket{job="counterpoint",instance="high-itl",le="30.0"}'
        values: 0+100x20
      - series: 'counterpoint_inter_token_latency_seconds_bucket{job="counterpoint",instance="high-itl",le="+Inf"}'
        values: 0+100x20
      - series: 'counterpoint_time_to_first_token_seconds_bucket{job="counterpoint",instance="healthy",le="10.0"}'
        values: 0+99x20
      - series: 'counterpoint_time_to_first_token_seconds_bucket{job="counterpoint",instance="healthy",le="30.0"}'
        values: 0+100x20
      - series: 'counterpoint_time_to_first_token_seconds_bucket{job="counterpoint",instance="healthy",le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - { eval_time: 5m, alertname: CounterpointSlow, exp_alerts: [] }
      - eval_time: 15m
        alertname: CounterpointSlow
        exp_alerts:
          - exp_labels: { job: counterpoint, instance: high-ttft, severity: warning }
            exp_annotations: &slow
              summary: The p95 time to first token exceeds 10 s, or the p95 inter-token latency exceeds 1 s.
          - exp_labels: { job: counterpoint, instance: high-itl, severity: warning }
            exp_annotations: *slow

  - name: failing
    interval: 1m
    input_series:
      - series: 'counterpoint_http_requests_total{job="counterpoint",instance="non-streaming",status="200"}'
        values: 0+90x20
      - series: 'counterpoint_http_requests_total{job="counterpoint",instance="non-streaming",status="500"}'
        values: 0+10x20
      - series: 'counterpoint_request_success_total{job="counterpoint",instance="streaming"}'
        values: 0x20
      - series: 'counterpoint_request_failure_total{job="counterpoint",instance="streaming",reason="error"}'
        values: 0+10x20
      - series: 'counterpoint_http_requests_total{job="counterpoint",instance="healthy",status="400"}'
        values: 0+99x20
      - series: 'counterpoint_http_requests_total{job="counterpoint",instance="healthy",status="500"}'
        values: 0+1x20
      - series: 'counterpoint_request_success_total{job="counterpoint",instance="healthy"}'
        values: 0+10x20
      - series: 'counterpoint_request_failure_total{job="counterpoint",instance="healthy",reason="abort"}'
        values: 0+90x20
      - series: 'counterpoint_request_failure_total{job="counterpoint",instance="healthy",reason="grammar"}'
        values: 0+90x20
    alert_rule_test:
      - { eval_time: 3m, alertname: CounterpointFailing, exp_alerts: [] }
      - eval_time: 10m
        alertname: CounterpointFailing
        exp_alerts:
          - exp_labels: { job: counterpoint, instance: non-streaming, severity: critical }
            exp_annotations: &failing
              summary: Over 5% of requests fail. The server's log has the cause.
          - exp_labels: { job: counterpoint, instance: streaming, severity: critical }
            exp_annotations: *failing
