# The objectives: 95% of interactive answers within 375 ms, and 99.9% of requests without a server fault.
groups:
  - name: foretype-objectives
    rules:
      - alert: ForetypeSlowAnswers
        expr: |
          sum by (model) (rate(foretype_request_seconds_bucket{priority="interactive", le="0.375"}[5m]))
            / sum by (model) (rate(foretype_request_seconds_count{priority="interactive"}[5m])) < 0.95
        for: 10m
        labels: {severity: page}
        annotations: {summary: "Only {{ $value | humanizePercentage }} of {{ $labels.model }}'s answers come within 375 ms."}
      - alert: ForetypeFailingRequests
        # At 14.4 times the allowed rate, a month's error budget lasts two days.
        expr: |
          sum(rate(foretype_requests_total{outcome=~"internal|unavailable"}[5m]))
            / sum(rate(foretype_requests_total[5m])) > 14.4 * 0.001
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests fail. The gateways' logs give the cause."}
      - alert: ForetypeShedding
        expr: sum(rate(foretype_refusals_total{priority="interactive"}[5m])) / scalar(sum(rate(foretype_requests_total[5m]))) > 0.02
        for: 10m
        labels: {severity: page}
        annotations: {summary: "Interactive requests are being shed. Add workers."}
  - name: foretype-causes
    rules:
      - alert: ForetypeNoScheduler
        expr: (sum(foretype_scheduler_leader) or vector(0)) < 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: "No scheduler leads. Check the schedulers and Redis."}
      - alert: ForetypeNoDecodeWorker
        expr: max by (model) (foretype_workers{role="decode"}) == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "No decode worker serves {{ $labels.model }}."}
      - alert: ForetypeKeysStale
        expr: foretype_keys_stale == 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} cannot read its keys file, so revoked keys still work. Run foretype check-keys."}
      - alert: ForetypeKvPressure
        expr: |
          sum by (model) (foretype_kv_blocks{role="decode", state="in_use"})
            / sum by (model) (foretype_kv_blocks{role="decode"}) > 0.85
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Running requests leave {{ $labels.model }} little room to cache editors' files."}
      - alert: ForetypeHandoffsFailing
        expr: sum by (model) (rate(foretype_handoff_failures_total[5m])) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Prompts are being computed twice. The decode workers' logs give the cause."}
      - alert: ForetypeSelfCheckFailed
        expr: foretype_degraded == 1
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} failed its self-check, and runs a slower back end."}
