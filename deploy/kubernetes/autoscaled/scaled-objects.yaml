# A worker takes minutes to start, so the thresholds lie well below saturation. Lost metrics are an error, never idleness.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: prefill-worker}
spec:
  scaleTargetRef: {name: prefill-worker}
  minReplicaCount: 2
  maxReplicaCount: 16
  pollingInterval: 10
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {policies: [{type: Percent, value: 50, periodSeconds: 120}]}
        scaleDown: {stabilizationWindowSeconds: 600, policies: [{type: Pods, value: 1, periodSeconds: 120}]}
  triggers:
    - name: queue-wait  # its 95th percentile, in seconds; 0 while there is no traffic
      type: prometheus
      metricType: Value
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.05"
        query: >-
          (histogram_quantile(0.95, sum by (le) (rate(foretype_queue_wait_seconds_bucket{role="prefill", priority="interactive"}[1m]))) >= 0)
          or 0 * max(foretype_scheduler_leader)
    - name: busy  # the share of its time that a worker spends in steps
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.6"
        query: >-
          sum(rate(foretype_step_seconds_sum{role="prefill"}[1m]))
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: decode-worker}
spec:
  scaleTargetRef: {name: decode-worker}
  minReplicaCount: 2
  maxReplicaCount: 16
  pollingInterval: 10
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: {policies: [{type: Percent, value: 50, periodSeconds: 120}]}
        scaleDown: {stabilizationWindowSeconds: 600, policies: [{type: Pods, value: 1, periodSeconds: 120}]}
  triggers:
    - name: queue-wait  # its 95th percentile, in seconds; 0 while there is no traffic
      type: prometheus
      metricType: Value
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.05"
        query: >-
          (histogram_quantile(0.95, sum by (le) (rate(foretype_queue_wait_seconds_bucket{role="decode", priority="interactive"}[1m]))) >= 0)
          or 0 * max(foretype_scheduler_leader)
    - name: kv-pressure  # the share of a worker's blocks that running requests hold
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.5"
        query: >-
          sum(sum without (state) (avg_over_time(foretype_kv_blocks{role="decode", state="in_use"}[1m]))
          / sum without (state) (foretype_kv_blocks{role="decode"}))
    - name: batch-fill  # the share of a worker's --max-running that is taken
      type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        ignoreNullValues: "false"
        threshold: "0.6"
        query: >-
          sum(sum without (state) (avg_over_time(foretype_sequences{role="decode"}[1m])) / foretype_sequence_slots)
