"""Reads the cards' load from NVML on a thread, as a busy driver can take long to answer."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

log = logging.getLogger(__name__)

_INTERVAL_S = 1.0


class Readings(NamedTuple):
    """Each by the card's UUID."""

    utilization: dict[str, float]
    used_bytes: dict[str, float]
    total_bytes: dict[str, float]


class GpuReadings:
    def __init__(self, uuids: Sequence[str]) -> None:
        self.latest = Readings({}, {}, {})
        if not uuids:
            return
        try:
            import pynvml

            pynvml.nvmlInit()
            handles = {uuid: pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids}
        except Exception as error:  # NVML's errors have no class until it is imported
            log.warning("no GPU metrics, as NVML is not usable: %s", error)
            return
        self.latest = _read(pynvml, handles)
        threading.Thread(target=self._keep_reading, args=(pynvml, handles), name="nvml", daemon=True).start()

    def _keep_reading(self, nvml: Any, handles: dict[str, Any]) -> None:
        while True:
            time.sleep(_INTERVAL_S)
            self.latest = _read(nvml, handles)


def _read(nvml: Any, handles: dict[str, Any]) -> Readings:
    readings = Readings({}, {}, {})
    for uuid, handle in handles.items():
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            readings.used_bytes[uuid] = memory.used
            readings.total_bytes[uuid] = memory.total
            readings.utilization[uuid] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        except nvml.NVMLError as error:  # a MIG slice, for one, reports no utilization
            log.debug("NVML gave no reading for %s: %s", uuid, error)
    return readings
