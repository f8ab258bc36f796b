"""Combines the Prometheus metrics of the gateway's processes into those of one gateway."""

import operator
from collections.abc import Callable, Iterable

from prometheus_client import Metric
from prometheus_client.registry import Collector

_CUMULATIVE = ("counter", "histogram", "summary")
# Every other metric is summed. The limit of open files is for each process, so the fullest one is shown.
_COMBINE: dict[str, Callable[[float, float], float]] = {
    "foretype_build_info": max,
    "foretype_keys_stale": max,
    "process_open_fds": max,
    "process_max_fds": min,
    "process_start_time_seconds": min,
    "python_info": max,
}

_Series = tuple[str, frozenset[tuple[str, str]]]  # a sample's name and labels


class MergedMetrics(Collector):
    """The latest snapshot of each running process, and what processes that have ended had counted."""

    def __init__(self) -> None:
        self._running: dict[int, list[Metric]] = {}
        self._ended: list[Metric] = []

    def update(self, pid: int, snapshot: list[Metric]) -> None:
        self._running[pid] = snapshot

    def retire(self, pid: int) -> None:
        """Its gauges go and its counts stay, or Prometheus would take the drop for a restart of the whole."""
        counts = [metric for metric in self._running.pop(pid, ()) if metric.type in _CUMULATIVE]
        self._ended = _merge([self._ended, counts])

    def collect(self) -> list[Metric]:
        return _merge([self._ended, *self._running.values()])


def _merge(snapshots: Iterable[list[Metric]]) -> list[Metric]:
    merged: dict[str, tuple[Metric, dict[_Series, int]]] = {}  # with the index of each series in its samples
    for snapshot in snapshots:
        for metric in snapshot:
            total, indices = merged.setdefault(
                metric.name, (Metric(metric.name, metric.documentation, metric.type), {})
            )
            combine = _COMBINE.get(metric.name, operator.add)
            for sample in metric.samples:
                index = indices.setdefault((sample.name, frozenset(sample.labels.items())), len(total.samples))
                value = _exactly_summable(sample.value) if metric.type in _CUMULATIVE else sample.value
                if index == len(total.samples):
                    total.samples.append(sample._replace(value=value))
                else:
                    total.samples[index] = sample._replace(value=combine(total.samples[index].value, value))
    return [total for total, _ in merged.values()]


def _exactly_summable(value: float) -> float:
    """Rounded to a multiple of 2**-20, about a millionth. Sums of those, up to 2**33, are the same in any order.

    Otherwise a sum of seconds could fall by its last bit when a process is retired, which also looks like a restart.
    """
    return round(value * 2**20) / 2**20
