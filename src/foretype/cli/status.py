"""`foretype status`."""

import asyncio
import json
import signal
import socket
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

from foretype.broker import keys
from foretype.broker.snapshot import Snapshot, take_snapshot
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Role
from foretype.protocol.status import MemberStatus, total_acceptance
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
        Console().print(_render(report))


def _watch(settings: ServiceSettings, report: dict[str, Any], as_json: bool) -> None:
    console = Console()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cursor comes back
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        for view in _views(settings, report, as_json):
            if isinstance(view, str):
                print(view, file=sys.__stdout__, flush=True)
            elif console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")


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

    def is_unpaired(prefill: MemberStatus) -> bool:
        decoders = cluster.workers(Role.DECODE, prefill.model)
        return not prefill.draining and not any(map(prefill.can_hand_off_to, decoders))

    prefillers = [each | {"unpaired": is_unpaired(cluster.members[each["id"]])} for each in members(Role.PREFILL)]
    acceptance = total_acceptance(row for status in cluster.members.values() for row in status.acceptance)
    common = ("host", "pid", "draining", "metrics")
    return {
        "queues": [
            {"model": model, "priority": priority.label, "key": keys.queue(model, priority), "length": length}
            for (model, priority), length in snapshot.queues.items()
        ],
        "workers": prefillers + members(Role.DECODE),
        "schedulers": [
            each | {"leader": each["id"] == cluster.leader} for each in members(Role.SCHEDULER, fields=common)
        ],
        "gateways": members(Role.GATEWAY, fields=(*common, "running", "recent", "keys_problem")),
        "acceptance": sorted(map(msgspec.structs.asdict, acceptance), key=lambda row: list(row.values())),
    }


def _render(report: dict[str, Any]) -> Group:
    leaders = sum(scheduler["leader"] for scheduler in report["schedulers"])
    schedulers = Text(f"Schedulers: {leaders} leading, {len(report['schedulers']) - leaders} standing by.")
    warnings = [
        Text(f"{gateway['id']} still uses earlier keys, revoked ones too: {gateway['keys_problem']}", style="bold red")
        for gateway in report["gateways"]
        if gateway["keys_problem"]
    ]
    warnings += [Text(_why_unpaired(worker), style="yellow") for worker in report["workers"] if worker.get("unpaired")]
    queues = _queue_table(report["queues"])
    workers = _worker_table(report["workers"])
    gateways = _gateway_table(report["gateways"])
    revisions = _revision_lines(report["workers"])
    acceptance = _acceptance_tables(report["acceptance"])
    return Group(queues, "", workers, *revisions, "", gateways, "", *acceptance, schedulers, *warnings)


def _why_unpaired(worker: dict[str, Any]) -> str:
    return (
        f"{worker['id']} gets no work: no decode worker has both its revision, {worker['revision']}, "
        f"and one of its transports, {', '.join(worker['usable_transports'])}."
    )


def _revision_lines(workers: list[dict[str, Any]]) -> list[Text]:
    """Where a model has several, each names its workers."""
    ids: dict[tuple[str, str], list[str]] = {}
    for worker in workers:
        ids.setdefault((worker["model"], worker["revision"]), []).append(worker["id"])
    counts = Counter(model for model, _ in ids)
    return [
        Text(f"{model} at {revision}" + (f": {', '.join(names)}" if counts[model] > 1 else ""))
        for (model, revision), names in sorted(ids.items())
    ]


def _acceptance_tables(rows: list[dict[str, Any]]) -> Iterator[Table | Text | str]:
    """One for each revision, as a canary is judged by comparing them."""
    for (model, revision), its_rows in groupby(rows, lambda row: (row["model"], row["revision"])):
        yield Text(f"Suggestions of {model} at {revision}", style="bold")
        table = _table("Tenant", "Source", "Shown", "Accepted", "Share", "Characters", title="")
        for row in its_rows:
            share = f"{row['accepted'] / row['shown']:.0%}"
            _add_row(table, row["tenant"], row["source"], row["shown"], row["accepted"], share, row["characters"])
        yield from (table, "")


def _queue_table(queues: list[dict[str, Any]]) -> Table:
    table = _table("Model", "Interactive", "Standard", "Batch", title="Queued")
    for model in dict.fromkeys(queue["model"] for queue in queues):
        lengths = [queue["length"] for queue in queues if queue["model"] == model]
        _add_row(table, model, *lengths)
    return table


def _worker_table(workers: list[dict[str, Any]]) -> Table:
    # In containers every pid is 1, while the host's name is that of the container or pod.
    place = "pid" if all(worker["host"] == socket.gethostname() for worker in workers) else "host"
    headings = (place.title(), "Running", "Waiting", "KV in use", "Cached", "Hits", "Hand-offs")
    table = _table("Worker", *headings, title="Workers")
    for worker in workers:
        counters = Counter(worker["counters"])
        blocks = worker["kv_blocks"]
        transports = "/".join(sorted(set(worker["transports"].values())))
        prompt_tokens = counters["cached_tokens"] + counters["prompt_tokens_computed"]
        _add_row(
            table,
            _label(worker),
            *(worker[field] for field in (place, "running", "waiting")),
            f"{worker['kv_blocks_in_use']}/{blocks}",
            f"{worker['kv_blocks_cached'] / blocks:.0%}",
            f"{counters['cached_tokens'] / prompt_tokens:.0%}" if prompt_tokens else "-",
            f"{counters['handoffs'] + counters['prefilled']} {transports}".strip(),
        )
    return table


def _gateway_table(gateways: list[dict[str, Any]]) -> Table:
    headings = ("Open", "Answers/s", "First p50", "Total p50", "Total p95")
    table = _table("Gateway", *headings, title="Gateways, over the last 10 s")
    for gateway in gateways:
        if recent := gateway["recent"]:
            rate = recent["requests_per_s"]
            times = [f"{recent[field]:.0f} ms" for field in ("first_token_p50_ms", "total_p50_ms", "total_p95_ms")]
        else:
            rate = 0
            times = ["-", "-", "-"]
        _add_row(table, _label(gateway), gateway["running"], rate, *times)
    return table


def _label(member: dict[str, Any]) -> str:
    return f"{member['id']} (draining)" if member["draining"] else str(member["id"])


def _table(first: str, *others: str, title: str) -> Table:
    table = Table(first, title=title, title_justify="left", title_style="bold", box=None, padding=(0, 1, 0, 0))
    for heading in others:
        table.add_column(heading, justify="right")
    table.columns[0].no_wrap = True
    return table


def _add_row(table: Table, *cells: object) -> None:
    table.add_row(*(Text(str(cell)) for cell in cells))  # Text, so that a name is never read as markup
