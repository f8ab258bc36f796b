# The base, with its workers on CPUs. Build their image with --build-arg EXTRA=cpu.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - {path: every-worker.yaml, target: {kind: Deployment, name: ".*-worker"}}
