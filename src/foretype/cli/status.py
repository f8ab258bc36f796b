"""`foretype status`."""

import asyncio
import json
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

import msgspec
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from foretype.broker import diagnosis
from foretype.broker.cluster import Cluster
from foretype.broker.snapshot import Snapshot, take_snapshot
from foretype.cli.tables import add_row, console, new_table, plain
from foretype.protocol.errors import StartupError
from foretype.protocol.names import Role, name_of
from foretype.protocol.status import DecodeStatus, GatewayStatus, PrefillStatus, WorkerStatus, total_acceptance
from foretype.stack.discovery import join_running_stack
from foretype.startup.settings import ServiceSettings

_WATCH_S = 1.0


def show_status(settings: ServiceSettings, as_json: bool, watch: bool) -> None:
    join_running_stack(settings, or_the_newest=True)
    report = describe(asyncio.run(take_snapshot(settings)))
    if watch:
        _watch(settings, report, as_json)
    elif as_json:
        print(json.dumps(report, indent=2))
    else:
        console().print(_render(report))


def _watch(settings: ServiceSettings, report: dict[str, Any], as_json: bool) -> None:
    output = Console() if sys.stdout.isatty() else console()  # a live view must know where its lines break
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cursor comes back
    with suppress(KeyboardInterrupt), Live(console=output, auto_refresh=False) as live:
        for view in _views(settings, report, as_json):
            if isinstance(view, str):
                print(view, file=sys.__stdout__, flush=True)
            elif output.is_terminal:
                live.update(view, refresh=True)
            else:
                output.print(view, "")


def _views(settings: ServiceSettings, report: dict[str, Any], as_json: bool) -> Iterator[str | Group]:
    """An error is shown like a report, so that watching goes on through a restart of Redis."""
    yield json.dumps(report) if as_json else _render(report)
    while True:
        time.sleep(_WATCH_S)
        try:
            report = describe(asyncio.run(take_snapshot(settings)))
            yield json.dumps(report) if as_json else _render(report)
        except StartupError as error:
            yield json.dumps({"error": str(error)}) if as_json else Group(Text(str(error), style="red"))


def describe(snapshot: Snapshot) -> dict[str, Any]:
    cluster = snapshot.cluster

    def members(role: Role, fields: tuple[str, ...] = ()) -> list[dict[str, Any]]:
        """With these fields of their statuses, or with all."""
        rows = []
        for name, status in cluster.members.items():
            if status.role is role:
                values = msgspec.to_builtins(status)
                if fields:
                    values = {field: values[field] for field in fields}
                rows.append({"id": name} | values)
        return rows

    unpaired = {name for name, each in cluster.statuses(PrefillStatus).items() if diagnosis.is_unpaired(cluster, each)}
    prefillers = [each | {"unpaired": each["id"] in unpaired} for each in members(Role.PREFILL)]
    unused = diagnosis.unused_workers(cluster)
    acceptance = total_acceptance(
        row for status in cluster.statuses(GatewayStatus).values() for row in status.acceptance
    )
    common = ("host", "pid", "draining", "metrics", "version")
    leaders = {name_of(view.leader) for view in snapshot.partitions if view.leader}
    return {
        "queues": [queue._asdict() | {"priority": queue.priority.label} for queue in snapshot.queue_lengths],
        "workers": [each | {"unused": unused.get(each["id"], "")} for each in prefillers + members(Role.DECODE)],
        "revisions": _describe_revisions(cluster),
        "schedulers": [
            each | {"leader": name_of(each["id"]) in leaders} for each in members(Role.SCHEDULER, fields=common)
        ],
        "gateways": members(
            Role.GATEWAY, fields=(*common, "running", "recent", "keys_problem", "blocked_problem", "models")
        ),
        "acceptance": sorted(map(msgspec.structs.asdict, acceptance), key=lambda row: list(row.values())),
        "partitions": [_describe_partition(snapshot, view) for view in snapshot.partitions],
        "redis": snapshot.redis_address,
        "warnings": list(_warnings(snapshot)),
    }


def _describe_revisions(cluster: Cluster) -> list[dict[str, Any]]:
    """A revision is named by its files' content, so its workers may have read them from several places."""
    sources: dict[tuple[str, str], set[tuple[str, str]]] = {}
    for worker in cluster.statuses(WorkerStatus).values():
        its_sources = sources.setdefault((worker.model, worker.revision), set())
        if worker.source:  # those of 0.2.0 state none
            its_sources.add((worker.source, worker.adapter))
    return [
        {
            "model": model,
            "revision": revision,
            "sources": [{"source": source, "adapter": adapter} for source, adapter in sorted(its_sources)],
        }
        for (model, revision), its_sources in sorted(sources.items())
    ]


def _describe_partition(snapshot: Snapshot, view: Cluster) -> dict[str, Any]:
    return {
        "partition": view.partition,
        "leader": view.leader and name_of(view.leader),
        "node": snapshot.nodes.get(view.partition),
        "workers": len(view.statuses(WorkerStatus)),
        "queued": sum(queue.length for queue in snapshot.queue_lengths if queue.partition == view.partition),
    }


def _warnings(snapshot: Snapshot) -> Iterator[str]:
    cluster = snapshot.cluster
    for partition, reason in sorted(snapshot.unreachable.items()):
        yield f"partition {partition} is out of reach: {reason}"
    for view in snapshot.partitions:
        if cluster.leader and not view.leader:
            yield f"no scheduler leads partition {view.partition}"
    for name, status in cluster.statuses(GatewayStatus).items():
        if status.keys_problem:
            yield f"{name} still uses earlier keys, revoked ones too: {status.keys_problem}"
        if status.blocked_problem:
            yield f"{name} still uses earlier blocked words: {status.blocked_problem}"
    for name, worker in cluster.statuses(DecodeStatus).items():
        for phrases, problem in worker.phrases_problems.items():
            yield f"{name} still uses an earlier version of the phrases {phrases}: {problem}"
    if isolation := diagnosis.describe_isolation(cluster, snapshot.redis_address):
        yield isolation
    for model in sorted(cluster.models.difference(diagnosis.misnamed_models(cluster))):
        if not cluster.workers(Role.DECODE, model):
            yield diagnosis.why_no_decode_worker(cluster, model, snapshot.redis_address)
    yield from diagnosis.find_problems(cluster, cluster.models)


def _render(report: dict[str, Any]) -> Group:
    leaders = sum(scheduler["leader"] for scheduler in report["schedulers"])
    schedulers = f"Schedulers: {leaders} leading, {len(report['schedulers']) - leaders} standing by."
    if versions := sorted({scheduler["version"]["release"] for scheduler in report["schedulers"]}):
        schedulers += f" Version {' and '.join(versions)}."
    return Group(
        _queue_table(report["queues"]),
        "",
        *_worker_tables(report["revisions"], report["workers"]),
        _gateway_table(report["gateways"]),
        "",
        *_acceptance_tables(report["acceptance"]),
        *_partition_table(report["partitions"]),
        plain(schedulers),
        plain(f"Redis: {report['redis']}."),
        *(plain(f"Warning: {warning}.", "bold yellow") for warning in report["warnings"]),
    )


def _acceptance_tables(rows: list[dict[str, Any]]) -> Iterator[Table | Text | str]:
    """One for each revision, as a canary is judged by comparing them."""
    for (model, revision), its_rows in groupby(rows, lambda row: (row["model"], row["revision"])):
        yield plain(f"Suggestions of {model} at {revision}", "bold")
        table = new_table("Tenant", "Source", numbers=("Shown", "Accepted", "Share", "Characters"))
        for row in its_rows:
            share = f"{row['accepted'] / row['shown']:.0%}"
            add_row(table, row["tenant"], row["source"], row["shown"], row["accepted"], share, row["characters"])
        yield from (table, "")


def _queue_table(queues: list[dict[str, Any]]) -> Table:
    table = new_table("Model", numbers=("Interactive", "Standard", "Batch"), title="Queued")
    for model in dict.fromkeys(queue["model"] for queue in queues):
        lengths: Counter[str] = Counter()
        for queue in queues:
            lengths[queue["priority"]] += queue["length"] if queue["model"] == model else 0
        add_row(table, model, *lengths.values())
    return table


def _partition_table(partitions: list[dict[str, Any]]) -> Iterator[Table | str]:
    if len(partitions) > 1:
        table = new_table("Partition", "Scheduler", "Node", numbers=("Workers", "Queued"))
        for each in partitions:
            add_row(
                table, each["partition"], each["leader"] or "-", each["node"] or "-", each["workers"], each["queued"]
            )
        yield from (table, "")


def _worker_tables(revisions: list[dict[str, Any]], workers: list[dict[str, Any]]) -> Iterator[Table | Text | str]:
    """One for each revision of each model."""
    for each in revisions:
        model, revision = each["model"], each["revision"]
        its_workers = [worker for worker in workers if (worker["model"], worker["revision"]) == (model, revision)]
        yield plain(f"Workers of {model} at {revision}", "bold")
        for origin in each["sources"]:
            adapter = origin["adapter"] and f", with the adapter {origin['adapter']}"
            yield plain(f"From {origin['source']}{adapter}")
        headings = ("Pid", "Running", "Waiting", "KV in use", "Cached", "Hits", "Hand-offs")
        table = new_table("Worker", "Host", "Version", numbers=headings)
        for worker in its_workers:
            add_row(
                table,
                _label(worker),
                worker["host"],
                worker["version"]["release"],
                *(worker[field] for field in ("pid", "running", "waiting")),
                *_cache_cells(worker),
            )
        yield from (table, "")


def _cache_cells(worker: dict[str, Any]) -> list[str]:
    counters = Counter(worker["counters"])
    blocks = worker["kv_blocks"]
    transports = "/".join(sorted(set(worker.get("transports", {}).values())))
    prompt_tokens = counters["cached_tokens"] + counters["prompt_tokens_computed"]
    failed = f", {counters['handoffs_failed']} failed" if counters["handoffs_failed"] else ""
    host_blocks = worker["kv_host_blocks"]
    in_host = f", host {worker['kv_host_blocks_cached'] / host_blocks:.0%}" if host_blocks else ""
    return [
        f"{worker['kv_blocks_in_use']}/{blocks}",
        f"{worker['kv_blocks_cached'] / blocks:.0%}{in_host}",
        f"{counters['cached_tokens'] / prompt_tokens:.0%}" if prompt_tokens else "-",
        f"{counters['handoffs'] + counters['prefilled']} {transports}".strip() + failed,
    ]


def _gateway_table(gateways: list[dict[str, Any]]) -> Table:
    headings = ("Pid", "Open", "Answers/s", "First p50", "Total p50", "Total p95")
    table = new_table("Gateway", "Host", "Version", numbers=headings, title="Gateways, over the last 10 s")
    for gateway in gateways:
        if recent := gateway["recent"]:
            rate = recent["requests_per_s"]
            times = [f"{recent[field]:.0f} ms" for field in ("first_token_p50_ms", "total_p50_ms", "total_p95_ms")]
        else:
            rate = 0
            times = ["-", "-", "-"]
        version = gateway["version"]["release"]
        add_row(table, _label(gateway), gateway["host"], version, gateway["pid"], gateway["running"], rate, *times)
    return table


def _label(member: dict[str, Any]) -> str:
    state = "draining" if member["draining"] else "unused" if member.get("unused") else ""
    return f"{member['id']} ({state})" if state else str(member["id"])
