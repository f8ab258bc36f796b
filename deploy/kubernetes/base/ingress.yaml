# For ingress-nginx. Any other controller must also stream, speak HTTP/2 to the gRPC port, and keep bodies off its disk.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: http
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 4m
    nginx.ingress.kubernetes.io/client-body-buffer-size: 5m
spec:
  ingressClassName: nginx
  tls: [{hosts: [foretype.example.com], secretName: foretype-tls}]
  rules:
    - host: foretype.example.com
      http:
        paths:  # not /metrics
          - {path: /, pathType: Exact, backend: &gateway {service: {name: gateway, port: {name: http}}}}
          - {path: /v1, pathType: Prefix, backend: *gateway}
          - {path: /infill, pathType: Exact, backend: *gateway}
          - {path: /completion, pathType: Exact, backend: *gateway}
          - {path: /completions, pathType: Exact, backend: *gateway}
          - {path: /health, pathType: Exact, backend: *gateway}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: grpc
  annotations:
    nginx.ingress.kubernetes.io/backend-protocol: GRPC
    nginx.ingress.kubernetes.io/proxy-body-size: 4m
    nginx.ingress.kubernetes.io/client-body-buffer-size: 5m
spec:
  ingressClassName: nginx
  tls: [{hosts: [grpc.foretype.example.com], secretName: foretype-tls}]
  rules:
    - host: grpc.foretype.example.com
      http:
        paths: [{path: /, pathType: Prefix, backend: {service: {name: gateway, port: {name: grpc}}}}]
