# Redis may restart empty, so it has no volume. For failover, point FORETYPE_REDIS_URL at Sentinel instead.
apiVersion: apps/v1
kind: Deployment
metadata: {name: redis}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would split the cluster
  selector: {matchLabels: {app: redis}}
  template:
    metadata:
      labels: {app: redis}
    spec:
      containers:
        - name: main
          image: redis:7.4-alpine
          command: [sh, -c]
          args:
            - |
              exec redis-server - <<END
              requirepass "$FORETYPE_REDIS_PASSWORD"
              save ""
              appendonly no
              maxmemory 1gb
              END
          ports: [{name: redis, containerPort: 6379}]
          resources: {requests: {cpu: "1", memory: 1280Mi}}
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 1}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {medium: Memory, sizeLimit: 1Mi}}]
---
apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  selector: {app: redis}
  ports: [{name: redis, port: 6379}]
