"""What the bundle expects of the GPU machine. As a script, given the bundle's Python version, it checks that."""

import sys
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

if __name__ == "__main__":
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    if version != sys.argv[1]:
        sys.exit(f"gpu-check: the bundle is for Python {sys.argv[1]}, and this is {version}; name another in PYTHON")
    if missing := [name for name in ASSUMED_PACKAGES if find_spec(name) is None]:
        sys.exit(f"gpu-check: {sys.executable} lacks {', '.join(missing)}, which the bundle does not carry")
