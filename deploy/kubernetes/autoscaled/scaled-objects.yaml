# docs/autoscaling.md describes the triggers. Lost metrics are an error, never idleness.
#
# The thresholds aim at 95% of interactive answers within 200 ms. The HPA ignores a change of up to 10%.
#   busy: a prefill worker takes two steps' tokens ahead, over 200 ms of work, so answers are late before the scheduler
#     sees a wait. In an M/M/c queue of 16 ms prompts, 95% wait under 25 ms at 0.4 with two workers, 0.6 with four and
#     0.7 with eight. Real waits are longer, as prompts vary more and keep to the worker that has their cache.
#   batch-fill, kv-pressure: the load can double while a worker starts. With 32 slots at 55%, one request in 700 finds
#     none (Erlang C). The other half of the blocks is the editors' cache.
#   windows-cut: excerpts hide a shortage from the other triggers. About a quarter of edits follow a jump anyway.
#   queue-wait: an eighth of the 200 ms, so that both roles' waits leave 150 ms to compute.
#   queue-blocked: it sees a queue that stands still, in which no wait ends.
#   refusals: requests that are refused at once never wait. They may take a fifth of the 5% that can be late.
#
# Each query gives a total for all workers, and its threshold is what one worker may have of that. Three triggers
# measure the queue, and one the windows that are cut. Each of those is capped at twice its threshold, and multiplied by the
# workers that have served for a minute, so it asks for at most twice as many. A role's waits and refusals count only if it
# causes a third of them, since in a long queue even the lesser part of a wait is long.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: prefill-worker}
spec:
  scaleTargetRef: {name: prefill-worker}
  minReplicaCount: 2
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {stabilizationWindowSeconds: 0, policies: [{type: Percent, value: 100, periodSeconds: 15}]}
        scaleDown: {stabilizationWindowSeconds: 600, policies: [{type: Pods, value: 1, periodSeconds: 120}]}
  triggers:
    - name: busy  # the share of its time that a worker spends in steps
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.4"
        query: |-
          sum(rate(foretype_step_seconds_sum{namespace="$(NAMESPACE)", role="prefill"}[30s]))
    - name: queue-wait  # the 95th percentile of the wait for this role, in seconds
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.025"
        query: |-
          (
            clamp_max(histogram_quantile(0.95, sum by (le) (
              rate(foretype_queue_wait_seconds_bucket{namespace="$(NAMESPACE)", priority="interactive", role="prefill"}[30s])
            )) >= 0, 0.05)
            and sum(rate(foretype_queue_blocked_seconds_total{namespace="$(NAMESPACE)", priority="interactive", role="prefill"}[30s]))
              >= sum(rate(foretype_queue_blocked_seconds_total{namespace="$(NAMESPACE)", priority="interactive", role="decode"}[30s])) / 2
            or 0 * sum(rate(foretype_queue_blocked_seconds_total{namespace="$(NAMESPACE)", priority="interactive", role="prefill"}[30s]))
          ) * max(min_over_time(foretype_workers{namespace="$(NAMESPACE)", role="prefill"}[1m]))
    - name: queue-blocked  # the share of the time in which requests wait for this role
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.5"
        query: |-
          clamp_max(sum(rate(foretype_queue_blocked_seconds_total{namespace="$(NAMESPACE)", priority="interactive", role="prefill"}[30s])), 1)
          * max(min_over_time(foretype_workers{namespace="$(NAMESPACE)", role="prefill"}[1m]))
    - name: refusals  # the share of requests that are refused for want of this role
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.01"
        query: |-
          (
            clamp_max((
              sum(rate(foretype_refusals_total{namespace="$(NAMESPACE)", priority="interactive", role="prefill"}[30s]))
              > sum(rate(foretype_refusals_total{namespace="$(NAMESPACE)", priority="interactive", role="decode"}[30s])) / 2
            ) / sum(rate(foretype_queue_wait_seconds_count{namespace="$(NAMESPACE)", priority="interactive", role="prefill"}[30s])), 0.02)
            or 0 * sum(rate(foretype_refusals_total{namespace="$(NAMESPACE)", priority="interactive", role="prefill"}[30s]))
          ) * max(min_over_time(foretype_workers{namespace="$(NAMESPACE)", role="prefill"}[1m]))
    - name: windows-cut  # the share of timed requests that get an excerpt, while there is little idle time to catch up in
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.25"
        query: |-
          (
            clamp_max(
              sum(rate(foretype_timed_requests_total{namespace="$(NAMESPACE)", window="cut"}[30s]))
              / sum(rate(foretype_timed_requests_total{namespace="$(NAMESPACE)"}[30s])) > 0, 0.5
            )
            and avg(
              rate(foretype_step_seconds_sum{namespace="$(NAMESPACE)", role="prefill"}[30s])
              + rate(foretype_background_seconds_total{namespace="$(NAMESPACE)", role="prefill"}[30s])
            ) > 0.5
            or 0 * sum(rate(foretype_step_seconds_sum{namespace="$(NAMESPACE)", role="prefill"}[30s]))
          ) * max(min_over_time(foretype_workers{namespace="$(NAMESPACE)", role="prefill"}[1m]))
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: decode-worker}
spec:
  scaleTargetRef: {name: decode-worker}
  minReplicaCount: 2
  maxReplicaCount: 16
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {stabilizationWindowSeconds: 0, policies: [{type: Percent, value: 100, periodSeconds: 15}]}
        scaleDown: {stabilizationWindowSeconds: 600, policies: [{type: Pods, value: 1, periodSeconds: 120}]}
  triggers:
    - name: batch-fill  # the share of a worker's --max-running that is taken
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.5"
        query: |-
          sum(
            sum without (state) (avg_over_time(foretype_sequences{namespace="$(NAMESPACE)", role="decode"}[30s]))
            / foretype_sequence_slots{namespace="$(NAMESPACE)", role="decode"}
          )
    - name: kv-pressure  # the share of a worker's blocks that running requests hold
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.5"
        query: |-
          sum(
            sum without (state) (avg_over_time(foretype_kv_blocks{namespace="$(NAMESPACE)", role="decode", state="in_use"}[30s]))
            / sum without (state) (foretype_kv_blocks{namespace="$(NAMESPACE)", role="decode"})
          )
    - name: queue-wait  # the 95th percentile of the wait for this role, in seconds
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.025"
        query: |-
          (
            clamp_max(histogram_quantile(0.95, sum by (le) (
              rate(foretype_queue_wait_seconds_bucket{namespace="$(NAMESPACE)", priority="interactive", role="decode"}[30s])
            )) >= 0, 0.05)
            and sum(rate(foretype_queue_blocked_seconds_total{namespace="$(NAMESPACE)", priority="interactive", role="decode"}[30s]))
              >= sum(rate(foretype_queue_blocked_seconds_total{namespace="$(NAMESPACE)", priority="interactive", role="prefill"}[30s])) / 2
            or 0 * sum(rate(foretype_queue_blocked_seconds_total{namespace="$(NAMESPACE)", priority="interactive", role="decode"}[30s]))
          ) * max(min_over_time(foretype_workers{namespace="$(NAMESPACE)", role="decode"}[1m]))
    - name: queue-blocked  # the share of the time in which requests wait for this role
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.5"
        query: |-
          clamp_max(sum(rate(foretype_queue_blocked_seconds_total{namespace="$(NAMESPACE)", priority="interactive", role="decode"}[30s])), 1)
          * max(min_over_time(foretype_workers{namespace="$(NAMESPACE)", role="decode"}[1m]))
    - name: refusals  # the share of requests that are refused for want of this role
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.01"
        query: |-
          (
            clamp_max((
              sum(rate(foretype_refusals_total{namespace="$(NAMESPACE)", priority="interactive", role="decode"}[30s]))
              > sum(rate(foretype_refusals_total{namespace="$(NAMESPACE)", priority="interactive", role="prefill"}[30s])) / 2
            ) / sum(rate(foretype_queue_wait_seconds_count{namespace="$(NAMESPACE)", priority="interactive", role="decode"}[30s])), 0.02)
            or 0 * sum(rate(foretype_refusals_total{namespace="$(NAMESPACE)", priority="interactive", role="decode"}[30s]))
          ) * max(min_over_time(foretype_workers{namespace="$(NAMESPACE)", role="decode"}[1m]))
