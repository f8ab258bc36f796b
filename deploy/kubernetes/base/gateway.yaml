apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  replicas: 2
  selector: {matchLabels: {app: gateway}}
  template:
    metadata:
      labels: {app: gateway}
      annotations: {prometheus.io/port: "9100"}
    spec:
      containers:
        - name: main
          image: foretype-slim
          args: [gateway]
          env:
            - {name: FORETYPE_HOST, value: 0.0.0.0}
            - {name: FORETYPE_API_KEYS, value: /etc/foretype/keys.toml}
            # One for each core that it requests, up to 16.
            - {name: FORETYPE_PROCESSES, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9100}
          resources: {requests: {cpu: "2", memory: 1280Mi}}
          # Ready means that a request would be served. Alive only means that a process answers.
          startupProbe: {grpc: {port: 50051, service: liveness}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 50051}, periodSeconds: 3, failureThreshold: 5}
          livenessProbe: {grpc: {port: 50051, service: liveness}, timeoutSeconds: 5}
          lifecycle: {preStop: {exec: {command: [sleep, "8"]}}}  # until the proxy has stopped sending here
          volumeMounts: [{name: keys, mountPath: /etc/foretype, readOnly: true}]
      volumes:
        - {name: keys, secret: {secretName: foretype, items: [{key: keys.toml, path: keys.toml}]}}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: gateway}}
