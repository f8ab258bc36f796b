"""The FORETYPE_* variables of the environment."""

import os
import re

PREFIX = "FORETYPE_"
CONFIG_VARIABLE = "FORETYPE_CONFIG"

# Kubernetes gives every pod these for each Service, so a Service named foretype-redis sets FORETYPE_REDIS_PORT.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)")
_SERVICE_LINK_VALUES = ("tcp://", "udp://", "sctp://")


def is_from_kubernetes(name: str, value: str) -> bool:
    name = name.upper()
    return bool(_SERVICE_LINK.fullmatch(name)) or (name.endswith("_PORT") and value.startswith(_SERVICE_LINK_VALUES))


def given_variables() -> dict[str, str]:
    """The name of each variable that the user has set, by the setting that it would be. Case does not matter."""
    return {
        name.upper().removeprefix(PREFIX).lower(): name
        for name, value in os.environ.items()
        if name.upper().startswith(PREFIX) and value and not is_from_kubernetes(name, value)
    }
