"""A worker's Prometheus metrics. Every one is labelled with its model and role."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import REGISTRY, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from foretype.engine.engine import Engine
from foretype.engine.sequence import State
from foretype.engine.step import Step
from foretype.telemetry.metrics import COUNTS, SECONDS
from foretype.worker.gpu_readings import GpuReadings

_LABELS = ["model", "role"]
_STEP_SECONDS = Histogram("foretype_step_seconds", "Length of a step.", _LABELS, buckets=SECONDS)
_STEP_SEQUENCES = Histogram("foretype_step_sequences", "Sequences in a step.", _LABELS, buckets=COUNTS)
_STEP_TOKENS = Histogram("foretype_step_tokens", "Tokens in a step.", _LABELS, buckets=COUNTS)
_BACKGROUND_SECONDS = Counter("foretype_background_seconds", "Time in steps that no request waits for.", _LABELS)
_HANDOFF_SECONDS = Histogram("foretype_handoff_seconds", "Length of a pull.", [*_LABELS, "transport"], buckets=SECONDS)
_HANDOFF_BYTES = Counter("foretype_handoff_bytes", "KV pulled.", [*_LABELS, "transport"])

_TOKEN_KINDS = {  # label: the engine's counter
    "prompt": "prompt_tokens_computed",
    "cached": "cached_tokens",
    "repeated": "repeated_tokens",
    "generated": "generated_tokens",
    "drafted": "drafted_tokens",
    "accepted": "accepted_tokens",
    "draft_model": "draft_model_tokens",
}
_EVENTS = {
    "foretype_preemptions": ("preemptions", "Sequences that gave up their blocks."),
    "foretype_handoff_failures": ("handoffs_failed", "Prompts computed again because their hand-off failed."),
    "foretype_out_of_memory": ("out_of_memory", "Steps that ran out of device memory."),
    "foretype_worker_cancellations": ("cancelled", "Sequences dropped as cancelled or past their deadline."),
}


class WorkerMetrics(Collector):
    """Reads the engine's own counts at each scrape, so that a step pays for little."""

    def __init__(self, engine: Engine, model: str, role: str, gpus: Sequence[str], is_degraded: bool) -> None:
        self._engine = engine
        self._labels = [model, role]
        self._is_degraded = is_degraded
        self._step = [each.labels(model, role) for each in (_STEP_SECONDS, _STEP_SEQUENCES, _STEP_TOKENS)]
        self._background_seconds = _BACKGROUND_SECONDS.labels(model, role)
        self._gpus = GpuReadings(gpus)
        REGISTRY.register(self)

    def on_step(self, step: Step, seconds: float) -> None:
        if step.is_background:  # it fills idle time, so it must not make a worker look busy to an autoscaler
            self._background_seconds.inc(seconds)
            return
        for histogram, value in zip(self._step, (seconds, len(step.parts), step.tokens), strict=True):
            histogram.observe(value)

    def on_handoff(self, transport: str, size: int, seconds: float) -> None:
        _HANDOFF_SECONDS.labels(*self._labels, transport).observe(seconds)
        _HANDOFF_BYTES.labels(*self._labels, transport).inc(size)

    def collect(self) -> Iterator[Metric]:
        engine, pool, counters = self._engine, self._engine.pool, self._engine.counters
        tokens = {kind: counters[name] for kind, name in _TOKEN_KINDS.items()}
        yield self._family(CounterMetricFamily, "foretype_worker_tokens", "Tokens by kind.", "kind", tokens)
        for name, (counter, text) in _EVENTS.items():
            yield self._single(CounterMetricFamily, name, text, counters[counter])
        blocks = {"in_use": pool.in_use, "cached": pool.cached, "free": pool.available - pool.cached}
        yield self._family(GaugeMetricFamily, "foretype_kv_blocks", "Blocks of the KV pool.", "state", blocks)
        host = {"cached": pool.host_cached, "free": pool.host_size - pool.host_cached}
        yield self._family(GaugeMetricFamily, "foretype_kv_host_blocks", "Blocks of the host tier.", "state", host)
        moves = {"saved": counters["blocks_saved"], "restored": counters["blocks_restored"]}
        yield self._family(CounterMetricFamily, "foretype_kv_host_moves", "Blocks moved.", "direction", moves)
        states = [sequence.state for sequence in list(engine.batcher.sequences.values())]  # on another thread
        sequences = {state.name.lower(): states.count(state) for state in State}
        yield self._family(GaugeMetricFamily, "foretype_sequences", "Sequences held.", "state", sequences)
        yield self._single(GaugeMetricFamily, "foretype_sequence_slots", "--max-running.", engine.capacity.sequences)
        yield self._single(GaugeMetricFamily, "foretype_degraded", "1 after a failed self-check.", self._is_degraded)
        yield from self._collect_gpus()

    def _collect_gpus(self) -> Iterator[Metric]:
        busy, used, total = self._gpus.latest
        yield self._family(GaugeMetricFamily, "foretype_gpu_utilization_ratio", "Time with a kernel.", "gpu", busy)
        yield self._family(GaugeMetricFamily, "foretype_gpu_memory_used_bytes", "By all processes.", "gpu", used)
        yield self._family(GaugeMetricFamily, "foretype_gpu_memory_total_bytes", "The card's memory.", "gpu", total)

    def _family(self, kind: Any, name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
        family = kind(name, text, labels=[*_LABELS, label])
        for key, value in values.items():
            family.add_metric([*self._labels, key], value)
        return family  # type: ignore[no-any-return]

    def _single(self, kind: Any, name: str, text: str, value: int) -> Metric:
        family = kind(name, text, labels=_LABELS)
        family.add_metric(self._labels, value)
        return family  # type: ignore[no-any-return]
