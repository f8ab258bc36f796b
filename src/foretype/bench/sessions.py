"""A programmer's work in several files: its format, and a plan that replays it. docs/suggestions.md has the format."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from foretype.bench.plugins import OTHER_FILE_LINES, Plugin
from foretype.bench.recordings import Event, Moment, Session, patched
from foretype.bench.workloads import SUGGESTION_TOKENS, Ask, EditFacts, Plan, StreamStep, Workloads
from foretype.protocol.errors import StartupError
from foretype.text.document import CLOSED_PAIRS

MOST_REQUESTS = 20_000
_LONGEST_INSERTION = 40  # after a longer one, as after an edit in several places, editors do not ask


class _Edit(NamedTuple):
    number: int  # of its event
    path: str
    moment: Moment
    others: list[tuple[str, str]]  # the other open files, as (path, text), the latest used last
    typed: int
    asks: bool

    @property
    def line(self) -> tuple[str, int]:
        return self.path, self.moment.text.count("\n", 0, self.moment.cursor)

    @property
    def sides(self) -> tuple[str, str]:
        """Of the cursor, on its line."""
        text, cursor = self.moment.text, self.moment.cursor
        end = text.find("\n", cursor)
        return text[text.rfind("\n", 0, cursor) + 1 : cursor], text[cursor : end if end >= 0 else len(text)]


class Request(NamedTuple):
    edit: _Edit
    facts: EditFacts
    events: list[Event]  # since the request before, with its own


def requests_of(session: Session) -> Iterator[Request]:
    first_event = 0
    for _, group in itertools.groupby(_edits(session.events), lambda edit: edit.line):
        visit = list(group)
        final = "".join(visit[-1].sides)
        for edit in filter(lambda edit: edit.asks, visit):
            left, right = edit.sides
            is_kept = final.startswith(left) and final[len(left) :].endswith(right)
            facts = EditFacts(edit.typed, right, final[len(left) : len(final) - len(right)] if is_kept else "")
            yield Request(edit, facts, session.events[first_event : edit.number + 1])
            first_event = edit.number + 1


def session_plan(session: Session, workloads: Workloads, plugin: Plugin, most_requests: int | None) -> Plan:
    """One editor, which waits for each answer."""
    asks = []
    for edit, facts, events in itertools.islice(
        requests_of(session), min(most_requests or MOST_REQUESTS, MOST_REQUESTS)
    ):
        if plugin.streams_edits:
            ask = Ask("", SUGGESTION_TOKENS, facts.typed_next, document=0, step=StreamStep(events, edit.moment.cursor))
        else:
            latest = edit.others[max(len(edit.others) - plugin.other_files, 0) :]
            files = [(path, "".join(text.splitlines(True)[:OTHER_FILE_LINES])) for path, text in latest]
            ask = workloads.ask(*plugin.window(edit.moment), SUGGESTION_TOKENS, facts.typed_next, files)
        asks.append(replace(ask, edit=facts))
    if not asks:
        raise StartupError("the session has no edit after which an editor would ask for a suggestion")
    return Plan([asks])


def _edits(events: list[Event]) -> Iterator[_Edit]:
    texts: dict[str, str] = {}
    for number, event in enumerate(events):
        text = texts.pop(event.path, "")
        text = patched(text if event.open is None else event.open, event.patches)
        if event.patches:
            position, deleted, inserted = event.patches[-1]
            moment = Moment(text, position + len(inserted) - (inserted in CLOSED_PAIRS))
            typed = 0 if "\n" in inserted else max(len(inserted) - deleted, 0)
            asks = len(event.patches) == 1 and len(inserted) <= _LONGEST_INSERTION
            yield _Edit(number, event.path, moment, list(texts.items()), typed, asks)
        texts[event.path] = text
