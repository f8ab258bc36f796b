# Nothing comes in but what these allow. Egress is open, as pods download their model.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: metrics}
spec:
  podSelector: {}
  ingress:
    - from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
      ports: [{port: 9100, endPort: 9102}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: gateway}
spec:
  podSelector: {matchLabels: {app: gateway}}
  ingress:
    - from:
        # Some controllers run their proxies in a namespace of their own, and others beside the Gateway.
        - namespaceSelector: {matchLabels: {foretype/proxy: "true"}}
        - podSelector: {matchLabels: {gateway.networking.k8s.io/gateway-name: foretype}}
      ports: [{port: 8000}, {port: 50051}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: proxy}
spec:
  podSelector: {matchLabels: {gateway.networking.k8s.io/gateway-name: foretype}}
  ingress: [{}]  # from anywhere, and on any port, as the controller chooses them
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: redis}
spec:
  podSelector: {matchLabels: {app: redis}}
  ingress:
    - from:
        - podSelector: {matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: DoesNotExist}]}
      ports: [{port: 6379}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: handoff}
spec:
  podSelector: {matchLabels: {foretype/worker: "true"}}
  ingress:  # on any port, as NCCL chooses its own
    - from: [{podSelector: {matchLabels: {foretype/worker: "true"}}}]
