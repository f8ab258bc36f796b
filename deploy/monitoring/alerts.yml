# The objectives: 95% of interactive answers within 200 ms, and 99.9% of requests without a server fault.
# Grouping by namespace keeps installations apart. Where there is no such label, as in Compose, there is one group.
groups:
  - name: foretype-objectives
    rules:
      - alert: ForetypeSlowAnswers
        expr: |
          sum by (namespace, model) (rate(foretype_request_seconds_bucket{priority="interactive", le="0.2"}[5m]))
            / sum by (namespace, model) (rate(foretype_request_seconds_count{priority="interactive"}[5m])) < 0.95
        for: 10m
        labels: {severity: page}
        annotations: {summary: "Only {{ $value | humanizePercentage }} of {{ $labels.model }}'s answers come within 200 ms."}
      - alert: ForetypeFailingRequests
        # At 14.4 times the allowed rate, a month's error budget lasts two days.
        expr: |
          sum by (namespace) (rate(foretype_requests_total{outcome=~"internal|unavailable"}[5m]))
            / sum by (namespace) (rate(foretype_requests_total[5m])) > 14.4 * 0.001
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $value | humanizePercentage }} of requests fail. The gateways' logs give the cause."}
      - alert: ForetypeShedding
        # It names each role that causes a third of the refusals, and there is always one.
        expr: |
          sum by (namespace, role) (rate(foretype_refusals_total{priority="interactive"}[5m]))
            >= on (namespace) group_left sum by (namespace) (rate(foretype_refusals_total{priority="interactive"}[5m])) / 3
          and on (namespace)
          sum by (namespace) (rate(foretype_refusals_total{priority="interactive"}[5m]))
            / sum by (namespace) (rate(foretype_requests_total[5m])) > 0.02
        for: 10m
        labels: {severity: page}
        annotations:
          summary: >-
            Interactive requests are being shed.
            {{ if eq $labels.role "none" }}Idle workers would miss their deadlines too.{{ else }}Add {{ $labels.role }} workers.{{ end }}
  - name: foretype-causes
    rules:
      - alert: ForetypeWorkersShort
        # As the autoscaler's queue-wait and queue-blocked triggers, once it has had time to act.
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, model, role, le) (rate(foretype_queue_wait_seconds_bucket{priority="interactive"}[5m]))
          ) > 0.025
          and
          sum by (namespace, model, role) (rate(foretype_queue_blocked_seconds_total{priority="interactive"}[5m]))
            >= ignoring (role) group_left
            sum by (namespace, model) (rate(foretype_queue_blocked_seconds_total{priority="interactive"}[5m])) / 3
          or
          sum by (namespace, model, role) (rate(foretype_queue_blocked_seconds_total{priority="interactive"}[5m])) > 0.5
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Requests for {{ $labels.model }} are waiting for room. Add {{ $labels.role }} workers."}
      - alert: ForetypeNoScheduler
        # A namespace whose schedulers have vanished is known by its gateways, or by the schedulers of the last hour.
        expr: |
          (
            sum by (namespace) (foretype_scheduler_leader)
            or 0 * count by (namespace) (foretype_open_requests)
            or 0 * count by (namespace) (last_over_time(foretype_scheduler_leader[1h]))
            or on () vector(0)
          ) < 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: "No scheduler leads. Check the schedulers and Redis."}
      - alert: ForetypeNoDecodeWorker
        expr: max by (namespace, model, role) (foretype_workers{role="decode"}) == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "No decode worker serves {{ $labels.model }}. foretype status says if the set-up is wrong."}
      - alert: ForetypeKeysStale
        expr: foretype_keys_stale == 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} cannot read its keys file, so revoked keys still work. Run foretype keys check."}
      - alert: ForetypeKvPressure
        expr: |
          sum by (namespace, model, role) (foretype_kv_blocks{role="decode", state="in_use"})
            / sum by (namespace, model, role) (foretype_kv_blocks{role="decode"}) > 0.85
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Running requests leave {{ $labels.model }} little room to cache editors' files. Add decode workers."}
      - alert: ForetypeHandoffsFailing
        expr: sum by (namespace, model) (rate(foretype_handoff_failures_total[5m])) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "Prompts are being computed twice. foretype status gives the cause."}
      - alert: ForetypeSelfCheckFailed
        expr: foretype_degraded == 1
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} failed its self-check, and runs a slower back end."}
