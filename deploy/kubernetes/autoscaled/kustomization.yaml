# The base, with its workers scaled by KEDA. It needs a Prometheus that scrapes pods by their annotations.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: foretype
resources: [../base, scaled-objects.yaml]
patches:
  - target: {kind: Deployment, name: ".*-worker"}
    patch: '[{"op": "remove", "path": "/spec/replicas"}]'  # or every apply would undo the scaling
