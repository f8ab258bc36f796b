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
            - {name: config, mountPath: /etc/foretype-config, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: run, mountPath: /run/foretype}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: foretype-config}}
        - {name: cache, emptyDir: {}}  # a shared volume here saves each pod its download
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
