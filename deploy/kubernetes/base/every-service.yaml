apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true"}
    spec:
      terminationGracePeriodSeconds: 45  # longer than preStop and --drain-s together
      containers:
        - name: main
          envFrom: [{configMapRef: {name: foretype}}]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: run, mountPath: /run/foretype}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}  # a shared volume here saves each pod its download
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
