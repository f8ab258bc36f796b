"""Says what to install, before an import fails."""

from importlib.util import find_spec

from foretype.errors import StartupError

_MODULES = {"worker": ("numba", "ml_dtypes", "safetensors", "filelock", "torch")}


def require_extra(extra: str) -> None:
    if missing := [module for module in _MODULES[extra] if find_spec(module) is None]:
        raise StartupError(
            f"this needs the {extra} extra ({', '.join(missing)} missing); in a checkout, run: pip install '.[{extra}]'"
        )
