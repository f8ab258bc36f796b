# The base, with its workers scaled by KEDA. docs/autoscaling.md says what it needs of Prometheus.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: foretype
resources: [../base, scaled-objects.yaml]
patches:
  - target: {kind: Deployment, name: ".*-worker"}
    patch: '[{"op": "remove", "path": "/spec/replicas"}]'  # or every apply would undo the scaling

# kustomize warns that `vars` is deprecated, but do not convert it to `replacements`. Those are applied here, before an
# overlay has set its namespace, and the overlay's workers would then scale on the load in `foretype`.
vars:
  - name: NAMESPACE
    objref: {apiVersion: keda.sh/v1alpha1, kind: ScaledObject, name: decode-worker}
    fieldref: {fieldPath: metadata.namespace}
configurations: [var-references.yaml]
