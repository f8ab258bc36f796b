"""`foretype requests` and `foretype cancel`."""

import asyncio
import json
from collections import Counter
from typing import Any

import msgspec
from rich.table import Table

from foretype.broker.inquiry import ANSWER_WITHIN_S, Findings, find_requests
from foretype.cli.tables import add_row, console, new_table
from foretype.protocol.errors import StartupError
from foretype.protocol.open_requests import RequestSummary, Selection, Stage
from foretype.stack.discovery import join_running_stack
from foretype.startup.settings import ServiceSettings
from foretype.text.unicode import fix_surrogates


def select(ids: list[str] | None, key: str | None, tenant: str | None, priority: str | None) -> Selection:
    """An id may be given as OpenAI's routes show it, or as the attempt of a queue's entry."""
    spellings = set()
    for given in map(fix_surrogates, ids or ()):
        spellings |= {given, given.removeprefix("chat").removeprefix("cmpl-").partition(".")[0] or given}
    return Selection(frozenset(spellings), key and fix_surrogates(key), tenant and fix_surrogates(tenant), priority)


def show_requests(settings: ServiceSettings, selection: Selection, limit: int, as_json: bool) -> None:
    findings = _find(settings, selection, cancel=False)
    requests = findings.requests
    if as_json:
        _print_json(findings)
    elif requests:
        console().print(_sums_table(requests, "Open requests"))
        if limit:
            console().print("", _request_table(requests, limit))
    else:
        print("No request is open." if selection == Selection() else "No open request matches.")
    _fail_if_incomplete(findings, "listed")


def cancel_requests(settings: ServiceSettings, selection: Selection, as_json: bool) -> None:
    if selection == Selection():
        raise StartupError("say what to cancel: request ids, --key, --tenant or --priority")
    findings = _find(settings, selection, cancel=True)
    if as_json:
        _print_json(findings)
    elif findings.requests:
        console().print(_sums_table(findings.requests, "Cancelled"))
        print("\nTheir clients can still send more. `foretype keys revoke` stops that.")
    else:
        print("No open request matches.")
    _fail_if_incomplete(findings, "known to be cancelled")


def _find(settings: ServiceSettings, selection: Selection, cancel: bool) -> Findings:
    join_running_stack(settings, or_the_newest=True)
    return asyncio.run(find_requests(settings, selection, cancel))


def _fail_if_incomplete(findings: Findings, outcome: str) -> None:
    if findings.silent_gateways:
        names = ", ".join(findings.silent_gateways)
        raise StartupError(f"{names} did not answer within {ANSWER_WITHIN_S} s, so requests there are not {outcome}")


def _print_json(findings: Findings) -> None:
    requests = findings.requests
    sums = {"tenants": _sums(requests, "tenant"), "keys": _sums(requests, "tenant", "key")}
    print(json.dumps(sums | msgspec.to_builtins(findings), indent=2))


def _sums(requests: list[RequestSummary], *fields: str) -> list[dict[str, Any]]:
    """One row for each value of these fields, the largest first."""
    groups: dict[tuple[str, ...], list[RequestSummary]] = {}
    for request in requests:
        groups.setdefault(tuple(getattr(request, field) for field in fields), []).append(request)
    rows = []
    for values, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        stages = Counter(request.stage for request in group)
        counts = {"open": len(group), **{stage.value: stages[stage] for stage in Stage}, "oldest_s": group[0].age_s}
        rows.append(dict(zip(fields, values, strict=True)) | counts)
    return rows


def _sums_table(requests: list[RequestSummary], title: str) -> Table:
    table = new_table("Tenant", "Key", numbers=("Open", *(stage.title() for stage in Stage), "Oldest"), title=title)
    by_tenant: dict[str, list[dict[str, Any]]] = {}
    for row in _sums(requests, "tenant", "key"):
        by_tenant.setdefault(row["tenant"], []).append(row)
    for total in _sums(requests, "tenant"):
        rows = by_tenant[total["tenant"]]
        for row in rows if len(rows) == 1 else [total | {"key": "(all)"}, *rows]:
            counts = (row[field] for field in ("open", *Stage))
            add_row(table, row["tenant"], row["key"], *counts, f"{row['oldest_s']:.1f} s")
    return table


def _request_table(requests: list[RequestSummary], limit: int) -> Table:
    title = f"The oldest {limit} of {len(requests)}" if len(requests) > limit else ""
    table = new_table("Request", "Tenant", "Key", "Priority", "Stage", "Worker", numbers=("Age",), title=title)
    for each in requests[:limit]:
        cells = (each.id, each.tenant, each.key, each.priority, each.stage, each.worker or "-", f"{each.age_s:.1f} s")
        add_row(table, *cells)
    return table
