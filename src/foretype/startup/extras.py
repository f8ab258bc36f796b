"""Says what to install, before an import fails."""

from importlib.util import find_spec

from foretype.protocol.errors import StartupError

# torch is left out: the CPU back end runs without it, and the others ask for it when they load.
_MODULES = {"worker": ("numba", "ml_dtypes", "safetensors", "filelock"), "bench": ("matplotlib", "psutil")}


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules or _MODULES[extra] if find_spec(module) is None]:
        raise StartupError(
            f"this needs the {extra} extra ({', '.join(missing)} missing); in a checkout, run: pip install '.[{extra}]'"
        )
