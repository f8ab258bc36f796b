apiVersion: v1
kind: Namespace
metadata:
  name: foretype
  labels: {pod-security.kubernetes.io/enforce: restricted}
