"""A real Kubernetes control plane on loopback, with no node."""

import json
import os
import secrets
import ssl
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPSConnection

import yaml

from foretype.stack.processes import ProcessGroup
from support.cluster import eventually
from support.deployment import ROOT
from support.programs import self_signed

PROGRAMS = ("kubectl", "etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "openssl")
MANIFESTS = ROOT / "deploy/kubernetes"
SERVICE_NETWORK = "10.96.0.0/24"
PODS = "/api/v1/namespaces/foretype/pods"
API_KEY = "a-key-for-the-tests"
# Not the node controller, which would evict the pods of a node that sends no heartbeat.
_CONTROLLERS = "deployment,replicaset,endpointslice,serviceaccount,persistentvolume-binder"


@contextmanager
def control_plane():
    with tempfile.NamedTemporaryFile() as log, ProcessGroup(output=log) as group:
        try:
            yield ControlPlane(group)
        except BaseException:
            subprocess.run(["tail", "-n", "60", log.name])
            raise


class ControlPlane:
    def __init__(self, group):
        self.group, self.kubeconfig = group, group.folder / "kubeconfig"
        # Every client is given these, so that none can reach the developer's own cluster.
        self._variables = os.environ | {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": str(group.folder / "cache")}
        self._variables["GOGC"] = "800"  # kubectl parses large schemas at each apply, and then exits
        self._start_api_server(self._start_etcd())
        self.wait(lambda: self.try_kubectl("get", "--raw", "/readyz").returncode == 0)
        shared = {"kubeconfig": self.kubeconfig, "leader_elect": "false", "secure_port": 0}
        self.spawn("kube-controller-manager", controllers=_CONTROLLERS, **shared)
        self.spawn("kube-scheduler", **shared)

    def spawn(self, program, **flags):
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        return self.group.spawn(program, [program, *arguments])

    def wait(self, is_done, seconds=120):
        def check():
            for child in self.group.children:
                assert child.is_running, f"{child.name} {child.how_it_ended}"
            time.sleep(0.2)  # or the polling would starve what it waits for
            return is_done()

        return eventually(check, seconds)

    def try_kubectl(self, *arguments, objects=()):
        command = ["kubectl", *map(str, arguments)]
        return subprocess.run(
            command, input=yaml.dump_all(objects), env=self._variables, capture_output=True, text=True
        )

    def kubectl(self, *arguments, objects=()):
        """A warning counts as a failure, be it of a deprecated field or from pod security."""
        result = self.try_kubectl("--warnings-as-errors", *arguments, objects=objects)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, kinds, *arguments):
        return json.loads(self.kubectl("get", kinds, "--output=json", *arguments))["items"]

    def request(self, method, path, body=None):
        """For polling, where starting kubectl each time would cost more than all the rest."""
        headers = {"Authorization": f"Bearer {self._token}"}
        if method == "PATCH":
            headers["Content-Type"] = "application/strategic-merge-patch+json"
        with closing(HTTPSConnection("127.0.0.1", self._port, context=self._tls)) as connection:
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            answer = json.load(reply)
        assert reply.status == 200, answer
        return answer

    def pods(self, selector=""):
        return self.request("GET", f"{PODS}?labelSelector={selector}")["items"]

    def deployments(self):
        found = self.request("GET", "/apis/apps/v1/namespaces/foretype/deployments")["items"]
        return {each["metadata"]["name"]: each for each in found}

    def is_rolled_out(self):
        return all(map(_is_rolled_out, self.deployments().values()))

    def apply(self, folder):
        self.kubectl("apply", "--validate=strict", "--kustomize", folder)

    def create_secret(self):
        keys = self.group.folder / "keys.toml"
        keys.write_text(f'[[key]]\ntenant = "tests"\nsecret = "{API_KEY}"\n')
        subprocess.run([MANIFESTS / "create-secret", keys], env=self._variables, check=True)

    def _start_etcd(self):
        clients, peers = (f"http://127.0.0.1:{self.group.reserve_port()}" for _ in range(2))
        self.spawn(
            "etcd",
            data_dir=self.group.folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
        )
        return clients

    def _start_api_server(self, etcd):
        folder, port, token = self.group.folder, self.group.reserve_port(), secrets.token_hex()
        certificate, key = self_signed(folder / "api", "IP:127.0.0.1")
        self._port, self._token, self._tls = port, token, ssl.create_default_context(cafile=certificate)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self.spawn(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # it refuses a loopback address
            secure_port=port,
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="foretype-tests",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range=SERVICE_NETWORK,
            allow_privileged="true",  # as on real clusters, so that only pod security refuses such a pod
            disable_admission_plugins="TaintNodesByCondition",  # only the node controller lifts its taint
        )
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin", "namespace": "foretype"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(yaml.dump(config))


def overlay(folder, variant, **fields):
    """Writes a kustomization on top of one of ours, as a user would."""
    resources = [os.path.relpath(MANIFESTS / variant, folder)]
    (folder / "kustomization.yaml").write_text(yaml.dump({"resources": resources, **fields}))
    return folder


def patch(kind, name, *operations):
    """An entry for a kustomization's `patches`, from (path, value) pairs."""
    steps = [{"op": "add", "path": path, "value": value} for path, value in operations]
    return {"target": {"kind": kind, "name": name}, "patch": json.dumps(steps)}


def app(pod):
    return pod["metadata"]["labels"]["app"]


def condition(thing, kind):
    return next((each for each in thing["status"].get("conditions", []) if each["type"] == kind), {})


def is_ready(pod):
    return "deletionTimestamp" not in pod["metadata"] and condition(pod, "Ready").get("status") == "True"


def _is_rolled_out(deployment):
    status, wanted = deployment["status"], deployment["spec"]["replicas"]
    counts = {status.get(each, 0) for each in ("replicas", "updatedReplicas", "availableReplicas")}
    return status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == {wanted}
