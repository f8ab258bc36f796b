"""A container whose first process is systemd, as a host to install the units on."""

import io
import os
import subprocess
import tarfile
from contextlib import ExitStack, contextmanager

from support.cluster import eventually
from support.containers import engine
from support.deployment import ROOT

# The masked units would manage the kernel, which is the host's, or start a Redis that nobody uses.
_DOCKERFILE = """
FROM {base}
USER root
RUN apt-get update && apt-get install -y --no-install-recommends systemd redis-server \\
    && systemctl mask systemd-binfmt systemd-modules-load systemd-sysctl proc-sys-fs-binfmt_misc.automount \\
        dev-hugepages.mount sys-fs-fuse-connections.mount sys-kernel-config.mount sys-kernel-debug.mount \\
        sys-kernel-tracing.mount getty.target timers.target redis-server \\
    && userdel foretype
"""
# Docker mounts the cgroups read-only. In a cgroup namespace, this mount shows the container's own and no others.
_BOOT = "umount -R /sys/fs/cgroup && mount -t cgroup2 cgroup2 /sys/fs/cgroup && exec /usr/lib/systemd/systemd"


class Host:
    def __init__(self, container):
        self._container = container

    def attempt(self, script):
        """Its exit status and its output. It runs as root, beside a copy of deploy/."""
        status, output = self._container.exec_run(["bash", "-ec", script], workdir="/source")
        return status, output.decode().strip()

    def run(self, script):
        status, output = self.attempt(script)
        assert status == 0, output
        return output

    def show(self, unit, name):
        return self.run(f"systemctl show --value --property={name} {unit}")


@contextmanager
def systemd_host(base, model, tools):
    """On the image `base`, with the folder `model` at /model and no network."""
    image = f"{base}-systemd"
    build = ["docker", "buildx", "build", "--quiet", "--load", "--tag", image, "-"]
    subprocess.run(build, input=_DOCKERFILE.format(base=base), env=os.environ | tools, text=True, check=True)
    with ExitStack() as stack:
        stack.callback(engine().images.remove, image)
        container = engine().containers.create(
            image,
            entrypoint=["sh", "-c", _BOOT],
            environment={"container": "docker"},
            cap_add=["SYS_ADMIN"],  # for that mount, and for the units' own mount namespaces
            cgroupns="private",
            network_mode="none",
            tmpfs={"/run": "mode=755"},
            volumes=[f"{model}:/model:ro"],
        )
        stack.callback(container.remove, force=True)
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(ROOT / "deploy", "source/deploy")
        container.put_archive("/", archive.getvalue())
        container.start()
        host = Host(container)
        eventually(lambda: host.attempt("systemctl is-system-running")[1] in ("running", "degraded"))
        yield host
