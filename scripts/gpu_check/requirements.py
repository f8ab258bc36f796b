"""What the GPU machine must have. The bundle runs this as a script before it unpacks, on any Python from 3.8."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec

# Too large to carry, or bound to the versions of those that are. The bundle has everything else.
ASSUMED_PACKAGES = (
    "torch",
    "triton",
    "numpy",
    "numba",
    "llvmlite",
    "ml_dtypes",
    "transformers",
    "tokenizers",
    "safetensors",
    "huggingface_hub",
    "filelock",
)


def compiler_problem() -> str:
    """Triton builds its launchers with a C compiler. This finds the compiler and the headers as Triton does."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        return f"Triton needs a C compiler, and {compiler or 'gcc or clang'} is not on PATH; name one in CC"
    headers = sysconfig.get_paths("posix_prefix")["include"]
    if not os.path.exists(os.path.join(headers, "Python.h")):
        return f"Triton needs Python.h, which is not in {headers}; install Python's headers, such as python3-dev"
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, "-x", "c", "-", "-shared", "-fPIC", f"-I{headers}", "-o", os.path.join(folder, "trial.so")]
        trial = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    if trial.returncode:
        return f"{compiler} cannot build a Python extension, as Triton must: {trial.stderr.decode(errors='replace')}"
    return ""


def package_problem(versions: "dict[str, str]") -> str:
    """`versions` has the range that Foretype supports, for some of the packages."""
    if missing := [name for name in (*ASSUMED_PACKAGES, "packaging") if find_spec(name) is None]:
        return f"{sys.executable} lacks {', '.join(missing)}, which the bundle does not carry"
    from importlib.metadata import version

    from packaging.specifiers import SpecifierSet  # transformers brings it along

    unsuitable = [
        f"{name}{wanted}, and this is {version(name)}"
        for name, wanted in versions.items()
        if not SpecifierSet(wanted).contains(version(name), prereleases=True)
    ]
    return f"Foretype needs {'; '.join(unsuitable)}" if unsuitable else ""


def main() -> None:
    with open(os.path.join(os.path.dirname(__file__), "needs.json")) as file:
        needs = json.load(file)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    if python != needs["python"]:
        sys.exit(
            f"gpu-check: the bundle is for Python {needs['python']}, and {sys.executable} is {python}; "
            f"name another in PYTHON, or make the bundle with --python-version {python}"
        )
    if problems := [problem for problem in (package_problem(needs["versions"]), compiler_problem()) if problem]:
        sys.exit("\n".join(f"gpu-check: {problem}" for problem in problems))


if __name__ == "__main__":
    main()
