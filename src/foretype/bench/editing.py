"""Plans in which editors make real edits, recorded or invented, and ask for the rest of the line through a plug-in."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace

from foretype.bench.invented_edits import invent_recording
from foretype.bench.plugins import OTHER_FILE_LINES, Plugin
from foretype.bench.recordings import Moment, Recording, play
from foretype.bench.workloads import SUGGESTION_TOKENS, Ask, EditFacts, Plan, Workloads
from foretype.protocol.errors import StartupError

_LOOK_AHEAD = 300  # edits that are searched for what a line became
_INVENTED_CHARACTERS = 60_000  # the least in a file, so that even the largest window slides
_OTHER_FILE_TOKENS = 1024  # more than its lines will have
# A person's pace, from the recordings of code: about one edit a second in all, not counting breaks of over a minute.
_KEY_S, _PAUSE_S, _PAUSE_SHARE = 0.2, 8.0, 0.11


class Editing:
    def __init__(self, workloads: Workloads, plugin: Plugin, recording: Recording | None, seed: str) -> None:
        self._workloads, self._plugin, self._recording = workloads, plugin, recording
        self._random = random.Random(seed)

    def waiting(self, editors: int, edits: int, own_slots: bool = False) -> Plan:
        """Each editor asks after every edit, and makes the next as soon as it has the answer."""
        stretches = self._editors(editors, edits, own_slots)
        return Plan([asks[1:] for asks in stretches], [asks[0] for asks in stretches])

    def paced(self, editors: int, seconds: float, patience_s: float, own_slots: bool = False) -> Plan:
        """They type and pause as people do, and hang up on a request once it is both late and overtaken by the next."""
        times = [list(self._edit_times(seconds)) for _ in range(editors)]
        stretches = self._editors(editors, max(map(len, times)), own_slots)
        clients = [list(self._sent(asks[1:], its_times)) for asks, its_times in zip(stretches, times, strict=True)]
        return Plan(clients, [asks[0] for asks in stretches], patience_s=patience_s)

    def _editors(self, editors: int, edits: int, own_slots: bool) -> list[list[Ask]]:
        stretches = self._stretches(editors, edits)
        if self._plugin.streams_edits:
            stretches = [[replace(ask, document=number) for ask in asks] for number, asks in enumerate(stretches)]
        if own_slots:
            stretches = [[replace(ask, slot=slot) for ask in asks] for slot, asks in enumerate(stretches)]
        return stretches

    def _sent(self, asks: list[Ask], edit_times: list[float]) -> Iterator[Ask]:
        """Of one for each edit, those that the plug-in sends, with their times."""
        first_unasked = 0
        for number, at in self._request_times(edit_times):
            facts = [ask.edit for ask in asks[first_unasked : number + 1] if ask.edit]
            keystrokes = sum(each.typed for each in facts[:-1])
            edit = replace(facts[-1], unasked_edits=len(facts) - 1, unasked_keystrokes=keystrokes)
            yield replace(asks[number], at=at, edit=edit)
            first_unasked = number + 1

    def _edit_times(self, seconds: float) -> Iterator[float]:
        now = self._random.uniform(0, min(_PAUSE_S, seconds))
        while now <= seconds:
            yield now
            pauses = self._random.random() < _PAUSE_SHARE
            now += self._random.expovariate(1 / _PAUSE_S) if pauses else self._random.gammavariate(4, _KEY_S / 4)

    def _request_times(self, edit_times: list[float]) -> Iterator[tuple[int, float]]:
        sent = -math.inf
        for number, (at, following) in enumerate(itertools.pairwise([*edit_times, math.inf])):
            due = at + self._plugin.debounce_s
            if sent + self._plugin.throttle_s <= due <= following:
                sent = due
                yield number, due

    def _stretches(self, editors: int, edits: int) -> list[list[Ask]]:
        """For each editor, the request that opens its file, and then one for each edit."""
        wanted = 1 + edits + _LOOK_AHEAD
        if self._recording is None:
            files = (self._workloads.text(_INVENTED_CHARACTERS + 50 * edits) for _ in range(editors))
            recordings = (invent_recording(text, 1 + edits, self._random) for text in files)
            return [self._asks(list(itertools.islice(play(each), wanted)), 1 + edits) for each in recordings]

        # The first share is left out, since a recording begins with an empty file.
        total = len(self._recording.edits)
        share = total // (editors + 1)
        if share <= edits:
            needed = (editors + 1) * (edits + 1)
            raise StartupError(f"{editors} editors with {edits} edits each need {needed}; the recording has {total}")
        firsts = [share * (1 + each) + self._random.randrange(max(share - wanted + 1, 1)) for each in range(editors)]
        moments, played, stretches = play(self._recording), 0, []
        for first, following in itertools.pairwise([*firsts, total]):
            end = min(first + wanted, following)
            stretches.append(self._asks(list(itertools.islice(moments, first - played, end - played)), 1 + edits))
            played = end
        return stretches

    def _asks(self, moments: list[Moment], count: int) -> list[Ask]:
        files = [(f"other{number}", self._other_file()) for number in range(self._plugin.other_files)]
        windows = self._plugin.windows(moments)
        return [
            replace(
                self._workloads.ask(*window, SUGGESTION_TOKENS, rest, files),
                edit=_facts(moment, rest),
            )
            for moment, window, rest in zip(moments[:count], windows, _rests_of_lines(moments), strict=False)
        ]

    def _other_file(self) -> str:
        return "\n".join(self._workloads.prompt(_OTHER_FILE_TOKENS).split("\n")[:OTHER_FILE_LINES]) + "\n"


def _rests_of_lines(moments: list[Moment]) -> Iterator[str]:
    """What followed each moment's cursor by the time that its line was left."""
    for _, group in itertools.groupby(moments, lambda moment: moment.text.count("\n", 0, moment.cursor)):
        visit = list(group)
        final = _up_to_cursor(visit[-1]) + _after_cursor(visit[-1])
        for typed in map(_up_to_cursor, visit):
            yield final[len(typed) :] if final.startswith(typed) else "\n"  # which no suggestion of one line equals


def _facts(moment: Moment, rest_of_line: str) -> EditFacts:
    after = _after_cursor(moment)
    is_kept = rest_of_line != "\n" and rest_of_line.endswith(after)
    return EditFacts(moment.is_keystroke, after, rest_of_line.removesuffix(after) if is_kept else "")


def _after_cursor(moment: Moment) -> str:
    return moment.text[moment.cursor :].partition("\n")[0].removesuffix("\r")


def _up_to_cursor(moment: Moment) -> str:
    return moment.text[moment.text.rfind("\n", 0, moment.cursor) + 1 : moment.cursor]
