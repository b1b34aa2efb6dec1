groups:
  - name: counterpoint
    rules:
      - alert: CounterpointDown
        expr: >-
          up{job="counterpoint"} == 0
          or counterpoint_healthy == 0
          or absent(up{job="counterpoint"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The server is unreachable, or its engine is unresponsive.

      - alert: CounterpointSaturated
        expr: >-
          max by (job, instance) (counterpoint_num_requests_waiting) > 0
          or sum by (job, instance) (rate(counterpoint_http_requests_total{status="429"}[2m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests are continuously queued or rejected with 429. Add a replica, or enlarge the KV cache if it is full.

      - alert: CounterpointSlow
        expr: >-
          histogram_quantile(0.95, sum by (job, instance, le)
          (rate(counterpoint_time_to_first_token_seconds_bucket[5m]))) > 10
          or histogram_quantile(0.95, sum by (job, instance, le)
          (rate(counterpoint_inter_token_latency_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The p95 time to first token exceeds 10 s, or the p95 inter-token latency exceeds 1 s.

      # A failed stream has already sent status 200, so failed sequences are counted too.
      - alert: CounterpointFailing
        expr: >-
          sum by (job, instance) (rate(counterpoint_http_requests_total{status=~"5.."}[5m]))
          > 0.05 * sum by (job, instance) (rate(counterpoint_http_requests_total[5m]))
          or sum by (job, instance) (rate(counterpoint_request_failure_total{reason=~"error|timeout"}[5m]))
          > 0.05 * sum by (job, instance) (rate(counterpoint_request_success_total[5m]))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of requests fail. The server's log has the cause.
