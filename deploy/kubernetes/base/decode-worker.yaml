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
        # Up to 4 GiB of it are for evicted KV (--kv-host-mb).
        - {name: main, args: [decode-worker], resources: {requests: {memory: 12Gi}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: decode-worker}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: decode-worker}}
