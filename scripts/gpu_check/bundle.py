"""Packs the GPU check, with Foretype, its dependencies and Redis, for a Linux machine with no network."""

import argparse
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterable
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from foretype.bench.recordings import read_recording
from foretype.protocol.errors import StartupError
from foretype.stack.redis_server import find_redis_server
from gpu_check import ROOT
from gpu_check.requirements import ASSUMED_PACKAGES

MOST_BYTES = 60 << 20
_TEST_PACKAGES = ["hypothesis", "psutil", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
_GLIBC_MINORS = range(17, 29)  # up to 2.28, which torch's own wheels need
_GLIBC_LIBRARIES = ("libc.so", "libm.so", "libdl.so", "libpthread.so", "librt.so")  # must match the machine's loader
_REDIS_LAUNCHER = """#!/bin/sh
redis=$(dirname "$0")/../redis
LD_LIBRARY_PATH=$redis exec "$redis/redis-server" "$@"
"""


def _requirements() -> dict[str, Requirement]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = map(Requirement, [*project["dependencies"], *extras["cpu"], *extras["worker"], *_TEST_PACKAGES])
    return {each.name.replace("-", "_"): each for each in wanted if each.name != "foretype"}


def carried_requirements() -> list[str]:
    return [str(each) for name, each in _requirements().items() if name not in ASSUMED_PACKAGES]


def _supported_pythons(package: Distribution) -> SpecifierSet:
    return SpecifierSet(",".join(package.metadata.get_all("Requires-Python", [])))


def pinned_versions(installed: Iterable[Distribution], python_version: str) -> list[str]:
    """pip resolves for release 3.N.0. It is left to find an older version of a package that needs a later Python."""
    suitable = (each for each in installed if python_version in _supported_pythons(each))
    return sorted({f"{each.name}=={each.version}" for each in suitable})


def add_packages(tree: Path, python_version: str) -> None:
    """In the versions that are installed here, which the tests have run with."""
    machine = platform.machine()
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", f"--target={tree / 'packages'}"]
    subprocess.run([*install, "--no-deps", ROOT], check=True)  # with the metadata in which it finds its services
    shutil.rmtree(tree / "packages/bin")  # its scripts name this machine's interpreter

    constraints = tree / "constraints.txt"
    constraints.write_text("\n".join(pinned_versions(distributions(), python_version)))
    platforms = [f"manylinux2014_{machine}", *(f"manylinux_2_{minor}_{machine}" for minor in _GLIBC_MINORS)]
    install += ["--only-binary=:all:", f"--python-version={python_version}", f"--constraint={constraints}"]
    install += [f"--platform={name}" for name in platforms]
    subprocess.run([*install, *carried_requirements()], check=True)
    shutil.rmtree(tree / "packages/bin")
    remove_assumed_packages(tree / "packages")
    constraints.unlink()


def remove_assumed_packages(folder: Path) -> None:
    """gguf brings numpy along, which would hide the one that the machine's torch and numba are made for."""
    for package in list(distributions(path=[str(folder)])):
        if package.name.replace("-", "_") in ASSUMED_PACKAGES:
            for top in {file.parts[0] for file in package.files or ()} - {".."}:
                shutil.rmtree(folder / top)


def add_redis(tree: Path) -> None:
    """This machine's redis-server, with the libraries that it loads."""
    program = Path(find_redis_server()).resolve()
    (tree / "redis").mkdir()
    shutil.copy(program, tree / "redis/redis-server")
    linked = subprocess.run(["ldd", program], capture_output=True, text=True).stdout  # it fails for a static program
    for name, path in re.findall(r"(\S+) => (/.*) \(0x", linked):
        if not name.startswith(_GLIBC_LIBRARIES):
            shutil.copy(path, tree / "redis" / name)
    launcher = tree / "bin/redis-server"
    launcher.parent.mkdir()
    launcher.write_text(_REDIS_LAUNCHER)
    launcher.chmod(0o755)
    subprocess.run([launcher, "--version"], check=True, stdout=subprocess.DEVNULL)


def add_sources(tree: Path) -> None:
    for folder in ("scripts/gpu_check", "studies", "tests"):
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tree)  # for pytest's settings


def add_recording(tree: Path, path: Path) -> None:
    read_recording(path)  # so that a bad one is refused here, and not on the GPU machine
    (tree / "recording").mkdir()
    shutil.copyfile(path, tree / "recording" / path.name.lstrip("."))


def pack(tree: Path, folder: Path, python_version: str, most_bytes: int = MOST_BYTES) -> int:
    """Returns the bundle's size. One that is too large is not kept."""
    folder.mkdir(parents=True, exist_ok=True)
    archive = folder / "bundle.tar.gz"
    with tarfile.open(archive, "w:gz", compresslevel=6) as file:
        file.add(tree, ".")
    # These stay outside the archive, so that the machine is checked before anything is unpacked.
    scripts = [Path(shutil.copy(ROOT / "scripts/gpu_check" / name, folder)) for name in ("run.sh", "requirements.py")]
    versions = {name: str(each.specifier) for name, each in _requirements().items() if name in ASSUMED_PACKAGES}
    needs = folder / "needs.json"
    needs.write_text(json.dumps({"python": python_version, "versions": versions}))
    files = [archive, needs, *scripts]
    size = sum(path.stat().st_size for path in files)
    if size > most_bytes:
        for path in files:
            path.unlink()
        raise StartupError(f"the bundle takes {size / 2**20:.1f} MiB, and may take {most_bytes / 2**20:g}")
    return size


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpu-bundle", description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("gpu-bundle"), help="default: %(default)s")
    parser.add_argument("--python-version", default="3.12", help="the GPU machine's; default: %(default)s")
    parser.add_argument("--recording", type=Path, metavar="FILE", help="of edits, to carry; default: none")
    arguments = parser.parse_args()
    if not re.fullmatch(r"3\.(1[1-9]|[2-9]\d)", arguments.python_version):
        parser.error("--python-version takes a version such as 3.12, from 3.11 on")
    if sys.platform != "linux":
        parser.error("the bundle carries this machine's redis-server, so make it on Linux")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            tree = Path(scratch)
            if arguments.recording:
                add_recording(tree, arguments.recording)
            add_redis(tree)
            add_packages(tree, arguments.python_version)
            add_sources(tree)
            size = pack(tree, arguments.folder, arguments.python_version)
    except (StartupError, OSError) as error:
        sys.exit(f"gpu-bundle: {error}")
    except subprocess.CalledProcessError:
        sys.exit(f"gpu-bundle: cannot gather what Python {arguments.python_version} needs; the reason is above")
    print(f"{arguments.folder} takes {size / 2**20:.1f} MiB. Copy it to the GPU machine, and run: sh run.sh")


if __name__ == "__main__":
    main()
