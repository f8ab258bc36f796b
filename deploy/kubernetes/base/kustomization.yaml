apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: foretype
resources:
  - namespace.yaml
  - redis.yaml
  - gateway.yaml
  - scheduler.yaml
  - prefill-worker.yaml
  - decode-worker.yaml
  - routes.yaml
  - network-policy.yaml

images:  # build both targets of the Dockerfile, push them, and name them here
  - {name: foretype-slim, newName: foretype-slim, newTag: 0.3.0}
  - {name: foretype-worker, newName: foretype-worker, newTag: 0.3.0}

configMapGenerator:  # a change here rolls the pods
  - {name: foretype-config, files: [foretype.toml]}
  - name: foretype
    literals:
      - FORETYPE_CONFIG=/etc/foretype-config/foretype.toml
      - FORETYPE_REDIS_URL=redis://redis:6379
      - FORETYPE_METRICS_HOST=0.0.0.0
      - FORETYPE_METRICS_PORT=9100

patches:
  - {path: every-pod.yaml, target: {kind: Deployment}}
  - {path: every-service.yaml, target: {kind: Deployment, name: "gateway|scheduler|.*-worker"}}
  - {path: every-worker.yaml, target: {kind: Deployment, name: ".*-worker"}}
