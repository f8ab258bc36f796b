"""Which workers `foretype up` starts on its GPUs, and each one's share of its card."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import split_models
from foretype.runner.advice import Advice, Change, Outcome, find_advice
from foretype.runner.fit import AS_IT_IS, WhatIf, estimate_ranks, fit_on_gpus, usual_editors
from foretype.stack.stack import list_workers
from foretype.startup.gpus import GpuMemory, spread
from foretype.startup.settings import StackSettings

# A second worker on a card adds no compute, and takes more than half of the cache that editors come back to.
_LEAST_EDITORS_ON_A_SHARED_CARD = 32


class PlannedWorker(NamedTuple):
    decodes: bool
    fraction: float  # its --gpu-memory-fraction
    shares_card: bool
    kv_tokens: int  # 0 if it does not fit
    editors: int


class Arrangement(NamedTuple):
    prefill: int  # workers for each model
    workers: list[PlannedWorker]  # in the order of `list_workers`
    rejected: "Arrangement | None" = None  # the one with prefill workers, if they were left out

    @property
    def fits(self) -> bool:
        return all(worker.kv_tokens for worker in self.workers)

    @property
    def editors(self) -> int:
        return sum(worker.editors for worker in self.workers if worker.decodes)


def arrange(
    settings: StackSettings,
    checkpoints: Mapping[str, Checkpoint],
    gpus: Sequence[GpuMemory],
    what_if: WhatIf = AS_IT_IS,
) -> Arrangement:
    """The workers that the settings ask for, without the default prefill workers where those do more harm than good.

    `checkpoints` has each entry of --model, and `gpus` are those from --device on.
    """
    asked = _as_asked(settings, checkpoints, gpus, what_if)
    if "prefill" in settings.model_fields_set or settings.disaggregation == "always":
        return asked
    least = 1 if settings.kv_cache_tokens else _LEAST_EDITORS_ON_A_SHARED_CARD
    if all(worker.editors >= (least if worker.shares_card else 1) for worker in asked.workers):
        return asked
    alone = _as_asked(settings.model_copy(update={"prefill": 0}), checkpoints, gpus, what_if)
    is_better = alone.editors > asked.editors or not all(worker.editors for worker in asked.workers)
    return alone._replace(rejected=asked) if is_better and (alone.fits or not asked.fits) else asked


def advise_stack(
    settings: StackSettings,
    checkpoints: Mapping[str, Checkpoint],
    gpus_for: Callable[[StackSettings], Sequence[GpuMemory]],
) -> list[Advice]:
    """Changes with which every worker holds an editor."""

    def size(changed: StackSettings, what_if: WhatIf) -> Outcome:
        arrangement = arrange(changed, checkpoints, gpus_for(changed), what_if)
        workers = arrangement.workers
        editors = arrangement.editors if all(worker.editors for worker in workers) else 0
        return Outcome(min(worker.kv_tokens for worker in workers), editors)

    fewer_prefill: list[Change] = [{"prefill": count} for count in reversed(range(settings.prefill))]
    if fewer_prefill and settings.disaggregation == "always":
        fewer_prefill[-1]["disaggregation"] = "auto"
    fewer_decode: list[Change] = [{"decode": count} for count in reversed(range(1, settings.decode))]
    models = split_models(settings.model)
    one_model: list[Change] = [{"model": model} for model in models if len(models) > 1]
    return find_advice(settings, size, [fewer_prefill, fewer_decode, one_model])


def _as_asked(
    settings: StackSettings, checkpoints: Mapping[str, Checkpoint], gpus: Sequence[GpuMemory], what_if: WhatIf
) -> Arrangement:
    workers = list_workers(settings)
    firsts = [place.device for place in spread(len(workers), range(len(gpus)), settings.ranks, 1)]
    planned: dict[int, PlannedWorker] = {}
    for first in set(firsts):
        neighbors = {number: workers[number] for number, each in enumerate(firsts) if each == first}
        cards = gpus[first : first + settings.ranks]
        models = [checkpoints[model] for _, model in neighbors.values()]
        sized = {model: _worker_among(models, model, settings, cards, what_if) for model in set(models)}
        for (number, (service, _)), model in zip(neighbors.items(), models, strict=True):
            planned[number] = sized[model]._replace(decodes=service == "decode-worker")
    return Arrangement(settings.prefill, [planned[number] for number in range(len(workers))])


def _worker_among(
    models: Sequence[Checkpoint], own: Checkpoint, settings: StackSettings, cards: Sequence[GpuMemory], what_if: WhatIf
) -> PlannedWorker:
    """`models` has one for each worker on these cards. Each worker gets its weights, and an equal part of the rest."""
    weights = {
        model: max(rank.weights for rank in estimate_ranks(settings, model, cards, what_if)) for model in set(models)
    }
    above_mean = weights[own] - fmean(weights[model] for model in models)
    # Where another program holds part of a card, the first worker to start must not take all that is left.
    usable = min(settings.gpu_memory_fraction, *(card.free / card.total for card in cards))
    fraction = min(max(usable / len(models) + above_mean / min(card.total for card in cards), 0.001), 1)
    parts = [card._replace(free=int(card.free / len(models) + above_mean)) for card in cards]
    fit = fit_on_gpus(settings.model_copy(update={"gpu_memory_fraction": fraction}), own, parts, what_if)
    return PlannedWorker(False, fraction, len(models) > 1, fit.kv_tokens, usual_editors(fit, settings, own))
