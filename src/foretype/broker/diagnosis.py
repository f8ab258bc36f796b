"""Finds mistakes in a cluster's set-up from its heartbeats, for `foretype status`, /health and clients' errors."""

from collections.abc import Collection, Iterable, Iterator

from foretype.broker.cluster import Cluster
from foretype.protocol.messages import Role
from foretype.protocol.status import THIS_VERSION, MemberStatus

_MOST_NAMED = 3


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
    if not any(status.model for status in cluster.members.values()):
        return f"{lack}, and no worker at all has joined Redis at {redis_address}"
    return lack


def misnamed_models(cluster: Cluster) -> list[str]:
    """Those that workers serve, and that no gateway would let a client ask for."""
    statuses = cluster.members.values()
    offered = {model for status in statuses for model in status.models}
    return sorted({status.model for status in statuses if status.model} - offered) if offered else []


def find_problems(cluster: Cluster, models: Collection[str]) -> Iterator[str]:
    """What wastes workers or their work, for these models, even if requests are still served."""
    for name, status in cluster.other_versions.items():
        yield f"{name} is ignored, as it runs Foretype {status.version}, which does not mix with {THIS_VERSION}"
    for model in misnamed_models(cluster):
        if model in models:
            workers = (name for name, status in cluster.members.items() if status.model == model)
            yield f"no gateway's --model names {model}, so its workers get no work: {_some(workers)}"
    for name, status in cluster.members.items():
        if status.model not in models:
            continue
        if is_unpaired(cluster, status) and cluster.workers(Role.DECODE, status.model):
            yield f"{name} gets no work, as it cannot hand off to any decode worker: {_mismatch(cluster, status)}"
        for sender, reason in status.handoff_problems.items():
            yield f"hand-offs from {sender} to {name} fail, so prompts are computed twice: {reason}"


def is_unpaired(cluster: Cluster, status: MemberStatus) -> bool:
    if status.role is not Role.PREFILL or status.draining:
        return False
    return not any(map(status.can_hand_off_to, cluster.workers(Role.DECODE, status.model)))


def _mismatch(cluster: Cluster, prefill: MemberStatus) -> str:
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
