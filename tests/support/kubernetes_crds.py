"""Gateway API's and KEDA's kinds: the real definitions from the folder in KUBERNETES_CRDS, or else small stand-ins."""

import os

REAL_CRDS = os.environ.get("KUBERNETES_CRDS")

# A stand-in knows the names and types of the fields that the manifests use, and none of the real rules for their
# values. Check a new field against the real definitions before you add it here.
_PARENTS = [{"name": str, "sectionName": str}]
_BACKENDS = [{"name": str, "port": int}]
_LISTENER = {"name": str, "hostname": str, "port": int, "protocol": str, "tls": {"certificateRefs": [{"name": str}]}}
_HTTP_RULE = {
    "matches": [{"path": {"type": str, "value": str}}],
    "backendRefs": _BACKENDS,
    "timeouts": {"request": str},
}
_SPECS = {
    "gateway.networking.k8s.io/v1": {
        "Gateway": {"gatewayClassName": str, "listeners": [_LISTENER]},
        "HTTPRoute": {"parentRefs": _PARENTS, "rules": [_HTTP_RULE]},
        "GRPCRoute": {"parentRefs": _PARENTS, "rules": [{"backendRefs": _BACKENDS}]},
    },
    "keda.sh/v1alpha1": {
        "ScaledObject": {
            "scaleTargetRef": {"name": str},
            "minReplicaCount": int,
            "maxReplicaCount": int,
            "pollingInterval": int,
            "advanced": dict,
            "triggers": [{"name": str, "type": str, "metricType": str, "metadata": dict}],
        }
    },
}


def install_crds(cluster):
    if REAL_CRDS:
        cluster.kubectl("create", "--filename", REAL_CRDS)
    else:
        stand_ins = [_definition(api, kind, spec) for api, kinds in _SPECS.items() for kind, spec in kinds.items()]
        cluster.kubectl("create", "--filename=-", objects=stand_ins)
    plurals = ",".join(f"{kind.lower()}s" for kinds in _SPECS.values() for kind in kinds)
    cluster.wait(lambda: cluster.try_kubectl("get", plurals).returncode == 0)


def _definition(api_version, kind, spec):
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": _schema({"spec": spec})}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        # A group under k8s.io is refused without this annotation.
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def _schema(outline):
    if isinstance(outline, dict):
        return {"type": "object", "properties": {name: _schema(each) for name, each in outline.items()}}
    if isinstance(outline, list):
        return {"type": "array", "items": _schema(outline[0])}
    if outline is dict:
        return {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {"type": {str: "string", int: "integer"}[outline]}
