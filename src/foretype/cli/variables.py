"""Warns of FORETYPE_* variables that nothing reads."""

import os
import sys

from foretype.lsp.settings import LspSettings
from foretype.startup.catalog import nearest_name
from foretype.startup.settings import StackSettings
from foretype.startup.variables import PREFIX, given_variables

_SETTINGS = (*StackSettings.model_fields, *LspSettings.model_fields, "config")  # the clients' are the language server's
# Those of the Compose files, and one that a worker sets for its own processes.
_OTHERS = ("ca_bundle", "config_file", "image_prefix", "lists", "gpus_at_start")


def warn_of_unknown_variables() -> None:
    """It also removes them from the environment, so that the processes which this one starts do not warn again."""
    for name, variable in given_variables().items():
        if name not in _SETTINGS and name not in _OTHERS and not name.startswith("bench_"):
            nearest = PREFIX + nearest_name(name, _SETTINGS).upper()
            print(f"foretype: warning: {variable} is not a setting; the nearest name is {nearest}", file=sys.stderr)
            del os.environ[variable]
