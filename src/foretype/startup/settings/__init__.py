"""Every setting. A field `some_name` is the flag --some-name, FORETYPE_SOME_NAME, and some_name in a config file.

A new one also needs a group in startup/catalog.py, and a run of scripts/generate-settings.
"""

from foretype.startup.settings.common import MAX_PARTITIONS, InnerSettings, ServiceSettings, Settings
from foretype.startup.settings.folders import default_run_dir, private_folder
from foretype.startup.settings.gateway import MAX_GATEWAY_PROCESSES, GatewaySettings
from foretype.startup.settings.scheduler import SchedulerSettings
from foretype.startup.settings.stack import StackSettings
from foretype.startup.settings.worker import WorkerSettings

__all__ = [
    "MAX_GATEWAY_PROCESSES",
    "MAX_PARTITIONS",
    "GatewaySettings",
    "InnerSettings",
    "SchedulerSettings",
    "ServiceSettings",
    "Settings",
    "StackSettings",
    "WorkerSettings",
    "default_run_dir",
    "private_folder",
]
