"""The processor time that other processes have used."""

import ctypes
import os
import sys
import time

import psutil


def tree_seconds(pid: int) -> float:
    """Of a process and its living descendants, with all their threads."""
    root = psutil.Process(pid)
    return sum(map(_seconds, [root, *root.children(recursive=True)]))


def _seconds(process: psutil.Process) -> float:
    if sys.platform != "linux":
        return sum(process.cpu_times()[:2])
    # On Linux psutil counts in ticks of 10 ms, while the process's own clock counts nanoseconds.
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)
