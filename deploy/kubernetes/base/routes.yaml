# The way in, by Gateway API. docs/kubernetes.md lists what the controller must be set to do besides.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: foretype}
spec:
  gatewayClassName: example  # one of `kubectl get gatewayclass`
  listeners:
    - name: http
      hostname: foretype.example.com
      port: 443
      protocol: HTTPS
      tls: {certificateRefs: [{name: foretype-tls}]}
    - name: grpc
      hostname: grpc.foretype.example.com
      port: 443
      protocol: HTTPS
      tls: {certificateRefs: [{name: foretype-tls}]}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: http}
spec:
  parentRefs: [{name: foretype, sectionName: http}]
  rules:
    # Everything but /metrics.
    - matches:
        - path: {type: PathPrefix, value: /v1}
        - path: {type: Exact, value: /chat/completions}
        - path: {type: Exact, value: /completion}
        - path: {type: Exact, value: /completions}
        - path: {type: Exact, value: /infill}
        - path: {type: Exact, value: /api/generate}
      backendRefs: [{name: gateway, port: 8000}]
      timeouts: {request: 600s}  # 120 s in the queue, and then 2,048 tokens at 5 a second
    - matches:
        - path: {type: Exact, value: /}
        - path: {type: Exact, value: /health}
        - path: {type: Exact, value: /props}
        - path: {type: Exact, value: /tokenize}
        - path: {type: Exact, value: /detokenize}
        - path: {type: PathPrefix, value: /models}
        - path: {type: Exact, value: /api/show}
        - path: {type: Exact, value: /api/tags}
        - path: {type: Exact, value: /api/version}
      backendRefs: [{name: gateway, port: 8000}]
      timeouts: {request: 60s}  # a body may take 30 s to arrive
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute  # this kind has no field for time-outs
metadata: {name: grpc}
spec:
  parentRefs: [{name: foretype, sectionName: grpc}]
  rules:
    - backendRefs: [{name: gateway, port: 50051}]
