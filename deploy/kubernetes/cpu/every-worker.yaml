apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}  # no worker waits for another's GPU
  template:
    spec:
      tolerations: null
      containers:
        - name: main
          env:
            - {name: FORETYPE_BACKEND, value: cpu}
            # Or a worker would take every core of its node, and contend with its neighbours.
            - {name: FORETYPE_THREADS, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
          resources: {limits: null, requests: {memory: 8Gi}}
