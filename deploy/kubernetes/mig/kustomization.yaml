# A small model on MIG slices, one for each worker. These seven fill an 80 GB A100 or H100 that is cut into 1g.10gb.
# It needs the device plugin's "mixed" MIG strategy. Under "single", slices are called nvidia.com/gpu, as in the base.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: foretype
resources: [../base]
replicas:
  - {name: prefill-worker, count: 2}
  - {name: decode-worker, count: 5}
configMapGenerator:
  - name: foretype
    behavior: merge
    literals: [FORETYPE_MODEL=Qwen/Qwen2.5-Coder-1.5B]  # overrides the model in the base's foretype.toml
patches:
  - {path: every-worker.yaml, target: {kind: Deployment, name: ".*-worker"}}
