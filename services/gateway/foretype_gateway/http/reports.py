"""Reads the two routes on which a client says what became of a suggestion: our own, and Tabby's."""

from msgspec import Struct

from foretype.protocol.messages import Report
from foretype.protocol.request import Outcome
from foretype_gateway.acceptance import parse_report
from foretype_gateway.http import tabby
from foretype_gateway.http.parsing import parse_json


class _ReportBody(Struct):
    id: str
    outcome: Outcome
    index: int = 0
    characters: int | None = None


def read_report(data: bytes, tenant: str) -> Report:
    body = parse_json(data, _ReportBody)
    return parse_report(body.id, tenant, body.outcome, body.index, body.characters)


def read_tabby_event(data: bytes, tenant: str) -> Report:
    event = parse_json(data, tabby.Event)
    return parse_report(event.completion_id, tenant, event.outcome, event.choice_index or 0, None)
