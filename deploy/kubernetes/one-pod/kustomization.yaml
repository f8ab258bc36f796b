# A prefill and a decode worker in each pod, so that they can hand off over CUDA IPC.
# They share one container, because Kubernetes shows a GPU to one container only.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - path: both-workers.yaml
  - patch: '{$patch: delete, apiVersion: apps/v1, kind: Deployment, metadata: {name: prefill-worker, namespace: foretype}}'
  - patch: '{$patch: delete, apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: prefill-worker, namespace: foretype}}'
