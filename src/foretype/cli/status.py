"""`foretype status`."""

import asyncio
import json
from typing import Any

import msgspec
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from foretype.broker import keys
from foretype.broker.snapshot import Snapshot, take_snapshot
from foretype.messages import Role
from foretype.settings import ServiceSettings
from foretype.stack.discovery import running_stack_url


def show_status(settings: ServiceSettings, as_json: bool) -> None:
    if "redis_url" not in settings.model_fields_set:
        settings.redis_url = running_stack_url() or settings.redis_url
    report = describe(asyncio.run(take_snapshot(settings)))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        Console().print(_render(report))


def describe(snapshot: Snapshot) -> dict[str, Any]:
    cluster = snapshot.cluster

    def members(*roles: Role, fields: tuple[str, ...] = ()) -> list[dict[str, Any]]:
        cards = {name: msgspec.to_builtins(card) for name, card in cluster.members.items() if card.role in roles}
        return [{"id": name} | {field: card[field] for field in fields or card} for name, card in cards.items()]

    common = ("host", "pid", "draining")
    return {
        "queues": [
            {"model": model, "priority": priority.label, "key": keys.queue(model, priority), "length": length}
            for (model, priority), length in snapshot.queues.items()
        ],
        "workers": members(Role.PREFILL) + members(Role.DECODE),
        "schedulers": [
            each | {"leader": each["id"] == cluster.leader} for each in members(Role.SCHEDULER, fields=common)
        ],
        "gateways": members(Role.GATEWAY, fields=(*common, "running")),
    }


def _render(report: dict[str, Any]) -> Group:
    queues = _table("Model", "Interactive", "Standard", "Batch", title="Queued")
    for model in dict.fromkeys(queue["model"] for queue in report["queues"]):
        _add_row(queues, model, *(queue["length"] for queue in report["queues"] if queue["model"] == model))

    workers = _table("Worker", "Pid", "Running", "Waiting", "KV in use", "KV cached", "Hand-offs", title="Workers")
    for worker in report["workers"]:
        counters, blocks = worker["counters"], worker["kv_blocks"]
        transports = "/".join(sorted(set(worker["transports"].values())))
        _add_row(
            workers,
            worker["id"] + " (draining)" * worker["draining"],
            *(worker[field] for field in ("pid", "running", "waiting")),
            f"{worker['kv_blocks_in_use']}/{blocks}",
            f"{worker['kv_blocks_cached'] / blocks:.0%}",
            f"{counters.get('handoffs', counters.get('prefilled', 0))} {transports}".strip(),
        )

    leaders = sum(scheduler["leader"] for scheduler in report["schedulers"])
    running = sum(gateway["running"] for gateway in report["gateways"])
    summary = (
        f"Gateways: {len(report['gateways'])}, with {running} requests open. "
        f"Schedulers: {leaders} leading, {len(report['schedulers']) - leaders} standing by."
    )
    return Group(queues, "", workers, "", Text(summary))


def _table(first: str, *others: str, title: str) -> Table:
    table = Table(first, title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _add_row(table: Table, *cells: object) -> None:
    table.add_row(*(Text(str(cell)) for cell in cells))  # Text, so that a name is never read as markup
