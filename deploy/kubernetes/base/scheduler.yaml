apiVersion: apps/v1
kind: Deployment
metadata: {name: scheduler}
spec:
  replicas: 2  # one leads, and one stands by
  selector: {matchLabels: {app: scheduler}}
  template:
    metadata:
      labels: {app: scheduler}
      annotations: {prometheus.io/port: "9100"}
    spec:
      containers:
        - name: main
          image: foretype-slim
          args: [scheduler]
          ports: [{name: metrics, containerPort: 9100}]
          resources: {requests: {cpu: "1", memory: 512Mi}}
          readinessProbe: {httpGet: {path: /health, port: metrics}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /metrics, port: metrics}, initialDelaySeconds: 10, timeoutSeconds: 5}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: scheduler}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: scheduler}}
