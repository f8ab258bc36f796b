apiVersion: apps/v1
kind: Deployment
metadata: {name: decode-worker}
spec:
  replicas: 2
  selector: {matchLabels: {app: decode-worker}}
  template:
    metadata:
      labels: {app: decode-worker}
    spec:
      containers:
        - {name: main, args: [decode-worker]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: decode-worker}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: decode-worker}}
