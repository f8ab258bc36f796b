apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  # An old worker goes first, as its GPU may be the only one that the new worker can get.
  strategy: {rollingUpdate: {maxUnavailable: 1, maxSurge: 0}}
  progressDeadlineSeconds: 1900  # longer than a drain and the startup probe together
  template:
    metadata:
      labels: {foretype/worker: "true"}
      annotations: {prometheus.io/port: "9100"}
    spec:
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: main
          image: foretype-worker
          env:
            - {name: FORETYPE_BACKEND, value: cuda}
            - {name: FORETYPE_HANDOFF_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: FORETYPE_CLUSTER_SECRET, valueFrom: {secretKeyRef: {name: foretype, key: cluster-secret}}}
          ports: [{name: metrics, containerPort: 9100}]
          resources:
            requests: {cpu: "2"}
            limits: {nvidia.com/gpu: 1}
          # A worker whose step hangs exits by itself, and one that has only lost Redis must keep its weights loaded.
          startupProbe: {httpGet: {path: /metrics, port: metrics}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {httpGet: {path: /health, port: metrics}, periodSeconds: 5}
          livenessProbe: {httpGet: {path: /metrics, port: metrics}, periodSeconds: 10, timeoutSeconds: 5}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}]  # for NCCL and CUDA IPC
