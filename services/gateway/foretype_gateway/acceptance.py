"""Counts what becomes of suggestions. It keeps their ids and lengths, and no text.

A request's id begins with its gateway's, so any gateway can pass a report on to the one that remembers the request.
"""

import re
import secrets
from collections.abc import Sequence

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace
from prometheus_client import Counter

from foretype.broker.links import Links
from foretype.keys.file import ApiKey
from foretype.protocol.errors import invalid
from foretype.protocol.messages import Report
from foretype.protocol.names import Role
from foretype.protocol.request import Outcome
from foretype.protocol.status import Acceptance, total_acceptance
from foretype_gateway import metrics
from foretype_gateway.peers import Peers
from foretype_gateway.usage import OTHERS, UsageMetrics
from foretype_gateway.validation import MAX_CHOICES

MOST_REMEMBERED = 1 << 16  # requests, and editors that report
MOST_LABEL_SETS = 512  # of model, revision, tenant and source. Beyond them, new tenants are counted together.
MOST_REVISIONS = 8  # of each model. The counts of earlier ones are forgotten.
_TENANTS_IN_STATUS = 8
_NAME_PREFIX = f"{Role.GATEWAY}-"
_REQUEST_ID = re.compile(r"(?:(?:chat)?cmpl-)?([0-9a-f]{24})")


class Served(Struct):
    """A request that has been answered, and what has been reported of it."""

    model: str
    revisions: Sequence[str]  # of each choice. A request counts under that of its first.
    key: ApiKey
    editor: str
    lengths: Sequence[int]  # of each choice's text, so far
    is_inferred: bool | None = None  # of its first report. Only reports of that same kind count afterwards.
    verdict: Outcome | None = None
    characters: int = 0


def new_request_id(gateway_name: str) -> str:
    return (gateway_name.removeprefix(_NAME_PREFIX) + secrets.token_hex(12))[:24]


def parse_report(given_id: str, tenant: str, outcome: Outcome, index: int, characters: int | None) -> Report:
    request_id = _REQUEST_ID.fullmatch(given_id.strip())
    if request_id is None:
        raise invalid(f"{given_id[:40]!r} is not the id of a completion")
    if not 0 <= index < MAX_CHOICES:
        raise invalid(f"index must be between 0 and {MAX_CHOICES - 1}")
    if characters is not None and not 0 <= characters < 2**31:
        raise invalid(f"characters must be between 0 and {2**31 - 1}")
    return Report(request_id[1], tenant, outcome, index, characters)


class AcceptanceLedger:
    def __init__(self, links: Links, peers: Peers, usage: UsageMetrics) -> None:
        self._links = links
        self._peers = peers
        self._usage = usage
        self._tag_length = len(links.name) - len(_NAME_PREFIX)
        self._served: LRUCache[str, Served] = LRUCache(MOST_REMEMBERED)
        self._reporting_editors: LRUCache[str, bool] = LRUCache(MOST_REMEMBERED)
        self._counts: dict[tuple[str, str, str, str], Acceptance] = {}
        self._series: dict[tuple[str, str, str, str], dict[Outcome, Counter]] = {}  # under the same labels

    def remember(self, request_id: str, served: Served) -> None:
        self._served[request_id] = served

    def report(self, report: Report) -> None:
        """A report on a forgotten request, or on another tenant's, changes nothing. The client is not told."""
        if report.request_id in self._served:
            self.on_message(report)
        elif gateway := self._peers.find(_NAME_PREFIX + report.request_id[: self._tag_length]):
            self._links.send(gateway, report)

    def on_message(self, report: Report) -> None:
        served = self._served.get(report.request_id)
        if served is None or served.key.tenant != report.tenant or report.index >= len(served.lengths):
            return
        if not report.is_inferred:
            self._reporting_editors[served.editor] = True
        elif served.editor in self._reporting_editors:
            return
        if served.is_inferred is None:
            served.is_inferred = report.is_inferred
            self._count(served, Outcome.SHOWN)
        if served.is_inferred != report.is_inferred or report.outcome is Outcome.SHOWN:
            return
        if served.verdict is None:
            served.verdict = report.outcome
            self._count(served, report.outcome)
        if served.verdict is report.outcome is Outcome.ACCEPTED:
            length = served.lengths[report.index]
            self._count_characters(served, length if report.characters is None else min(report.characters, length))

    def status(self) -> list[Acceptance]:
        """Every heartbeat carries it, so only the busiest tenants have rows of their own."""
        rows = sorted(self._counts.values(), key=lambda row: -row.shown)
        named = list(dict.fromkeys(row.tenant for row in rows))[:_TENANTS_IN_STATUS]
        return total_acceptance([row if row.tenant in named else replace(row, tenant=OTHERS) for row in rows])

    def _count(self, served: Served, outcome: Outcome) -> None:
        labels = self._labels(served)
        row = self._counts[labels]
        setattr(row, outcome, getattr(row, outcome) + 1)
        self._series[labels][outcome].inc()
        self._usage.of(served.key).suggestions[outcome].inc()

    def _count_characters(self, served: Served, characters: int) -> None:
        """A suggestion may be accepted a word at a time, and each report gives the total."""
        labels, added = self._labels(served), max(characters - served.characters, 0)
        served.characters += added
        self._counts[labels].characters += added
        metrics.ACCEPTED_CHARACTERS.labels(*labels).inc(added)
        self._usage.of(served.key).accepted_characters.inc(added)

    def _labels(self, served: Served) -> tuple[str, str, str, str]:
        source = "inferred" if served.is_inferred else "reported"
        labels = served.model, served.revisions[0], served.key.tenant, source
        if labels not in self._counts and len(self._counts) >= MOST_LABEL_SETS:
            labels = served.model, served.revisions[0], OTHERS, source
        if labels not in self._counts:
            self._counts[labels] = Acceptance(*labels)
            # All start at 0, so that a rate of acceptance exists before the first one.
            self._series[labels] = {outcome: metrics.SUGGESTIONS.labels(*labels, outcome) for outcome in Outcome}
            metrics.ACCEPTED_CHARACTERS.labels(*labels)
            self._forget_old_revisions(served.model)
        return labels

    def _forget_old_revisions(self, model: str) -> None:
        rows = [labels for labels in self._counts if labels[0] == model]
        newest = list(dict.fromkeys(labels[1] for labels in reversed(rows)))[:MOST_REVISIONS]
        for labels in rows:
            if labels[1] not in newest:
                del self._counts[labels], self._series[labels]
                metrics.ACCEPTED_CHARACTERS.remove(*labels)
                for outcome in Outcome:
                    metrics.SUGGESTIONS.remove(*labels, outcome)
