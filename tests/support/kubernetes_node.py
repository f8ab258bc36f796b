"""A real node, with cluster DNS and a Gateway API controller. scripts/check-kubernetes isolates it."""

import hashlib
import io
import json
import os
import platform
import subprocess
import tarfile
from pathlib import Path

from support.kubernetes import SERVICE_NETWORK, condition

_POD_NETWORK, _BRIDGE = "10.244.0.0/24", "10.244.0.1"
_RUNTIME = "/run/node/containerd.sock"
_PAUSE = "localhost/pause:1"


def start_node(cluster):
    assert not _run("ip", "route"), "a node rewrites the firewall, so it needs a network namespace of its own"
    folder = Path(os.environ["NODE_FOLDER"])
    _make_network(folder)
    _start_containerd(cluster, folder)
    _start_kubelet(cluster, folder)
    cluster.spawn(
        "kube-proxy",
        kubeconfig=cluster.kubeconfig,
        hostname_override="localhost",
        cluster_cidr=_POD_NETWORK,
        healthz_bind_address="127.0.0.1:10256",
        conntrack_max_per_core=0,  # that limit belongs to the whole machine
    )
    names = f"kubernetes cluster.local {{\nkubeconfig {cluster.kubeconfig} test\n}}"
    (folder / "Corefile").write_text(f". {{\nbind {_BRIDGE}\n{names}\n}}\n")
    cluster.spawn("coredns", conf=folder / "Corefile")


def start_traefik(cluster):
    """Beside the node and not in a pod, so that it needs no image. Returns the name of its class."""
    flags = [
        "--providers.kubernetesgateway",
        "--entrypoints.https.address=127.0.0.1:443",
        "--global.checknewversion=false",
    ]
    cluster.group.spawn("traefik", ["traefik", *flags], {"KUBECONFIG": str(cluster.kubeconfig)})
    gateway_class = {
        "apiVersion": "gateway.networking.k8s.io/v1",
        "kind": "GatewayClass",
        "metadata": {"name": "traefik"},
        "spec": {"controllerName": "traefik.io/gateway-controller"},
    }
    cluster.kubectl("create", "--filename=-", objects=[gateway_class])
    return "traefik"


def _make_network(folder):
    _run("ip", "link", "add", "pods", "type", "bridge")
    _run("ip", "address", "add", f"{_BRIDGE}/24", "dev", "pods")
    _run("ip", "link", "set", "pods", "up")
    addresses = {"type": "host-local", "subnet": _POD_NETWORK, "routes": [{"dst": SERVICE_NETWORK}]}
    bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
    (folder / "cni").mkdir()
    (folder / "cni/pods.conflist").write_text(json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}))


def _start_containerd(cluster, folder):
    (folder / "containerd.toml").write_text(f"""
        version = 2
        root = "{folder}/containerd"
        state = "/run/node/state"
        grpc.address = "{_RUNTIME}"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{_PAUSE}"
        restrict_oom_score_adj = true
        cni = {{bin_dir = "{os.environ["CNI_PATH"]}", conf_dir = "{folder}/cni"}}
    """)
    cluster.spawn("containerd", config=folder / "containerd.toml")
    cluster.wait(Path(_RUNTIME).exists)
    for archive in (_pause_image(folder), folder / "images.tar"):
        _run("ctr", "--address", _RUNTIME, "--namespace", "k8s.io", "images", "import", archive)


def _start_kubelet(cluster, folder):
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": "127.0.0.1",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": f"unix://{_RUNTIME}",
        "cgroupRoot": f"/{os.environ['NODE_CGROUP']}",
        "clusterDNS": [_BRIDGE],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "0%"},  # naming one signal turns the others off
        "protectKernelDefaults": True,
        "volumePluginDir": str(folder / "volume-plugins"),
    }
    (folder / "kubelet.json").write_text(json.dumps(config))
    cluster.spawn(
        "kubelet",
        config=folder / "kubelet.json",
        kubeconfig=cluster.kubeconfig,
        root_dir=folder / "kubelet",
        hostname_override="localhost",  # the name by which the API server reaches it
        node_ip=_BRIDGE,
    )
    cluster.wait(lambda: [node for node in cluster.get("nodes") if condition(node, "Ready").get("status") == "True"])


def _pause_image(folder):
    """An archive of the image that holds each pod's namespaces open."""
    source = "#include <unistd.h>\nint main(void) { for (;;) pause(); }"
    subprocess.run(["cc", "-static", "-x", "c", "-o", folder / "pause", "-"], input=source, text=True, check=True)
    layer = _tar({"pause": (folder / "pause").read_bytes()})
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Entrypoint": ["/pause"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [_PAUSE], "Layers": ["layer.tar"]}]
    files = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    (folder / "pause.tar").write_bytes(_tar(files | {"layer.tar": layer}))
    return folder / "pause.tar"


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), 0o755
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def _run(*command):
    return subprocess.check_output(command, text=True)
