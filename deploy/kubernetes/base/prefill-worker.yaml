apiVersion: apps/v1
kind: Deployment
metadata: {name: prefill-worker}
spec:
  replicas: 2
  selector: {matchLabels: {app: prefill-worker}}
  template:
    metadata:
      labels: {app: prefill-worker}
    spec:
      containers:
        - {name: main, args: [prefill-worker], resources: {requests: {memory: 8Gi}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: prefill-worker}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: prefill-worker}}
