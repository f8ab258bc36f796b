"""`foretype why`: the slowest recent requests, from the gateways' memory or from a log, each with its cause."""

import asyncio
import heapq
import json
import re
import textwrap
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import IO, NamedTuple

import msgspec

from foretype.broker.inquiry import ANSWER_WITHIN_S, ask_gateways
from foretype.cli.request_lines import read_request_lines
from foretype.cli.tables import console, plain
from foretype.cli.verdicts import judge
from foretype.protocol.ended_requests import EndedRequest, LogLine, TimedStage
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import EndedFound, FindEnded
from foretype.protocol.open_requests import Selection
from foretype.stack.discovery import join_running_stack
from foretype.startup.settings import ServiceSettings

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_WIDTH = 100


class Query(NamedTuple):
    selection: Selection
    since: float  # on the wall clock
    limit: int
    latest: bool  # those, instead of the slowest


class _Found(NamedTuple):
    request: EndedRequest
    ended_at: datetime
    line: LogLine


def parse_since(text: str | None) -> float:
    if text is None:
        return 0.0
    if ago := re.fullmatch(r"(\d{1,9})([smhd])", text):
        return time.time() - int(ago[1]) * _UNIT_SECONDS[ago[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        reason = f"--since: {text!r} is neither an age such as 90s, 10m, 2h or 1d, nor a time such as 2027-01-04T09:30Z"
        raise StartupError(reason) from None


def show_why(settings: ServiceSettings, query: Query, log: IO[bytes] | None, as_json: bool) -> None:
    silent: list[str] = []
    if log:
        listed, matched = _choose(read_request_lines(log), query)
    else:
        join_running_stack(settings, or_the_newest=True)
        answers, silent = asyncio.run(ask_gateways(settings, lambda inbox: FindEnded(inbox, *query), EndedFound))
        listed, _ = _choose((line for answer in answers for line in answer.lines), query)
        matched = sum(answer.matched for answer in answers)

    if as_json:
        requests = [each.line | judge(each.request)._asdict() for each in listed]
        print(json.dumps({"matched": matched, "requests": requests, "silent_gateways": silent}, indent=2))
    elif listed:
        _print_requests(listed, matched, query.latest)
    elif log:
        print("No request in that log matches. Gateways log requests at --log-level info, the default.")
    else:
        print(
            "No recent request matches. `foretype requests` lists those that are still open, and --log reads older "
            "ones.\nA request with an unknown key has no key's name: look for it without --key and --tenant."
        )
    if silent:
        raise StartupError(
            f"{', '.join(silent)} did not answer within {ANSWER_WITHIN_S} s, so requests there are not listed; "
            "a gateway older than 0.3.0 never does"
        )


def _choose(lines: Iterable[LogLine], query: Query) -> tuple[list[_Found], int]:
    """Those to list, and how many match. It holds no more than it lists, however long the log is."""
    matched = 0

    def matching() -> Iterator[_Found]:
        nonlocal matched
        for found in filter(None, map(_read, lines)):
            each = found.request
            names = each.request_id, each.client_request_id, each.tenant, each.key, each.priority
            if found.ended_at.timestamp() >= query.since and query.selection.matches(*names):
                matched += 1
                yield found

    def rank(found: _Found) -> float:
        return found.ended_at.timestamp() if query.latest else found.request.ms

    return heapq.nlargest(query.limit, matching(), key=rank), matched


def _read(line: LogLine) -> _Found | None:
    try:
        request = msgspec.convert(line, EndedRequest)
        return _Found(request, datetime.fromisoformat(request.time), line)
    except (msgspec.ValidationError, ValueError):  # a damaged line, or another program's
        return None


def _print_requests(listed: list[_Found], matched: int, latest: bool) -> None:
    out = console()
    out.print(plain(f"The {'latest' if latest else 'slowest'} {len(listed)} of {matched:,} matching requests:"))
    for request, ended_at, _ in listed:
        key = f"{request.tenant}/{request.key}" if request.key and request.key != request.tenant else request.tenant
        when = f"{ended_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"
        out.print()
        out.print(plain(f"{request.ms:,.0f} ms  {request.outcome}  {when}  {key or '-'}  {request.request_id}", "bold"))
        why, advice = judge(request)
        rows = {"Stages": _stages(request), "Tokens": _tokens(request), "Why": why, "To do": advice}
        for label, text in rows.items():
            for number, part in enumerate(textwrap.wrap(text, _WIDTH - 10, break_on_hyphens=False)):
                out.print(plain(f"  {'' if number else label:8}{part}"))


def _stages(request: EndedRequest) -> str:
    spent = ((stage, request.stage_ms(stage)) for stage in TimedStage)
    return ", ".join(f"{stage} {ms:,.1f} ms" for stage, ms in spent if ms)


def _tokens(request: EndedRequest) -> str:
    counts = {
        "cached": request.cached_tokens,
        "computed": request.computed_tokens,
        "typed through": request.typed_through_tokens,
        "generated": request.completion_tokens,
    }
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
