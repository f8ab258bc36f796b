"""Finds mistakes in a cluster's set-up from its heartbeats, for `foretype status`, /health and clients' errors."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from foretype.broker.cluster import Cluster
from foretype.protocol.names import Role
from foretype.protocol.status import THIS_VERSION, DecodeStatus, OfferingStatus, WorkerStatus

_MOST_NAMED = 3
_ADD_TOKENIZER = "add these workers' source to the gateways' --model, under the same name"


def describe_isolation(cluster: Cluster, redis_address: str) -> str:
    """Empty unless the members lack a scheduler, or are only one. It needs no statuses, which workers do not get."""
    if cluster.other_partitions and not cluster.leader:
        theirs = f"the scheduler in Redis at {redis_address} has --partitions {cluster.other_partitions}"
        return f"{theirs}; every service needs the same"
    if len(cluster.alive) == 1:
        [member] = cluster.alive
        return (
            f"{member} is alone in Redis at {redis_address}; every service needs the same --redis-url and --partitions"
        )
    if not cluster.alive:
        return f"no service has joined Redis at {redis_address}"
    return "" if cluster.leader else f"no scheduler is running in Redis at {redis_address}"


def why_no_decode_worker(cluster: Cluster, model: str, redis_address: str) -> str:
    lack = f"no decode worker serves {model}"
    if others := misnamed_models(cluster):
        return f"{lack}, while workers serve {_some(others)}; give them and the gateway the same name in --model"
    if not cluster.statuses(WorkerStatus):
        return f"{lack}, and no worker at all has joined Redis at {redis_address}"
    return lack


def misnamed_models(cluster: Cluster) -> list[str]:
    """Those that workers serve, and that no gateway would let a client ask for."""
    offered = cluster.offer.models
    served = {status.model for status in cluster.statuses(WorkerStatus).values()}
    return sorted(served.difference(offered)) if offered else []


def why_no_gateway_can_use(worker: WorkerStatus, offer: OfferingStatus) -> str:
    """Empty if one can, or if there is none yet."""
    if not offer.models or offer.can_use(worker):
        return ""
    if worker.model not in offer.models:
        return f"no gateway's --model names {worker.model}"
    return f"no gateway has the tokenizer of {worker.model} at {worker.revision}; {_ADD_TOKENIZER}"


def unused_workers(cluster: Cluster) -> dict[str, str]:
    """Those that would take work, and that the set-up gives none, each with the reason."""
    offer = cluster.offer
    reasons: dict[tuple[object, ...], str] = {}  # for each kind, since workers are many and kinds are few
    unused = {}
    for name, status in cluster.statuses(WorkerStatus).items():
        if not status.draining:
            kind = status.role, status.model, status.revision, status.tokenizer, status.usable_transports
            if kind not in reasons:
                reasons[kind] = why_no_gateway_can_use(status, offer) or _why_without_partner(cluster, status)
            if reasons[kind]:
                unused[name] = reasons[kind]
    return unused


def find_problems(cluster: Cluster, models: Collection[str]) -> Iterator[str]:
    """What wastes workers or their work, for these models, even if requests are still served."""
    for name, status in cluster.other_versions.items():
        yield f"{name} is ignored, as it runs Foretype {status.version}, which does not mix with {THIS_VERSION}"
    unused = unused_workers(cluster)
    workers = {name: status for name, status in cluster.statuses(WorkerStatus).items() if status.model in models}
    by_reason: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(workers.keys() & unused, key=lambda name: (workers[name].role is Role.DECODE, name)):
        by_reason[unused[name]].append(name)
    for reason, names in by_reason.items():
        who = f"{names[0]} gets" if len(names) == 1 else f"each of {_some(names)} gets"
        yield f"{who} no work, as {reason}"
    in_use = {
        (status.model, status.revision): status
        for name, status in workers.items()
        if name not in unused and not status.draining
    }
    gateways = cluster.gateways
    for (model, revision), worker in in_use.items():
        lacking = [
            name for name, gateway in gateways.items() if model in gateway.models and not gateway.can_use(worker)
        ]
        if lacking:
            yield f"the tokenizer of {model} at {revision} is unknown to {_some(lacking)}; {_ADD_TOKENIZER}"
    for name, decoder in cluster.statuses(DecodeStatus).items():
        for sender, reason in decoder.handoff_problems.items() if name in workers else ():
            yield f"hand-offs from {sender} to {name} fail, so prompts are computed twice: {reason}"


def is_unpaired(cluster: Cluster, status: WorkerStatus) -> bool:
    if status.role is not Role.PREFILL or status.draining:
        return False
    return not any(map(status.can_hand_off_to, cluster.workers(Role.DECODE, status.model)))


def _why_without_partner(cluster: Cluster, worker: WorkerStatus) -> str:
    """Empty while the other role has no worker at all, which is no mismatch: they may still be starting."""
    model = worker.model
    if is_unpaired(cluster, worker) and cluster.workers(Role.DECODE, model):
        return f"it cannot hand off to any decode worker: {_mismatch(cluster, worker)}"
    if worker.role is Role.DECODE and cluster.needs_prefill:
        prefilled = {status.revision for status in cluster.workers(Role.PREFILL, model)}
        if prefilled and worker.revision not in prefilled:
            return f"--disaggregation always needs a prefill worker of {model} at {worker.revision}"
    return ""


def _mismatch(cluster: Cluster, prefill: WorkerStatus) -> str:
    decoders = cluster.workers(Role.DECODE, prefill.model)
    if alike := [status for status in decoders if status.revision == prefill.revision]:
        theirs = (transport for status in alike for transport in status.usable_transports)
        return f"its --transport allows {', '.join(prefill.usable_transports)}, and theirs {_some(theirs)}"
    return (
        f"its revision is {prefill.revision}, and theirs is {_some(status.revision for status in decoders)}; "
        "give both the same weights, --precision, --quantize, --dtype, --kv-dtype, --tensor-parallel "
        "and --pipeline-parallel"
    )


def _some(names: Iterable[str]) -> str:
    distinct = sorted(set(names))
    more = f" and {len(distinct) - _MOST_NAMED} more" if len(distinct) > _MOST_NAMED else ""
    return ", ".join(distinct[:_MOST_NAMED]) + more
