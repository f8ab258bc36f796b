apiVersion: apps/v1
kind: Deployment
metadata: {name: decode-worker, namespace: foretype}
spec:
  template:
    metadata:
      annotations: {prometheus.io/port: null}  # so that both ports are scraped
    spec:
      containers:
        - name: main
          args: [up, --workers-only, --log-level, info]
          ports: [{name: prefill-metrics, containerPort: 9101}]
          resources:
            requests: {cpu: "4", memory: 20Gi}  # with two GPUs as the limit, each worker gets its own
