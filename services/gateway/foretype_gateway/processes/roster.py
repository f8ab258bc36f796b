"""The state of each of the gateway's processes, in memory that they share."""

import ctypes
import mmap


class ProcessState(ctypes.Structure):
    """A process writes its own, and the supervisor clears it when the process dies. Times are monotonic; 0 is never."""

    _fields_ = (("alive_at", ctypes.c_double), ("serving_at", ctypes.c_double), ("name", ctypes.c_char * 48))
    alive_at: float  # when its event loop last ran, once it listens
    serving_at: float  # when it last could have served a request
    name: bytes  # in the cluster

    def clear(self) -> None:
        self.alive_at, self.serving_at, self.name = 0, 0, b""


def new_roster(processes: int) -> list[ProcessState]:
    """Call it before forking."""
    size = ctypes.sizeof(ProcessState)
    memory = mmap.mmap(-1, processes * size)
    return [ProcessState.from_buffer(memory, number * size) for number in range(processes)]
