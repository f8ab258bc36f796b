"""What is sent, and when. A plan depends on its seed alone, so every server gets the same one."""

import copy
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from foretype.bench.plugins import Layout
from foretype.bench.recordings import Event
from foretype.bench.trace_file import Arrival
from foretype.protocol.errors import StartupError
from foretype.text.families import choose_family
from foretype.text.raw_fim import format_raw_fim
from foretype.text.tokenizer import Tokenizer

_KEYS_A_REQUEST = (1, 6)
SUGGESTION_TOKENS = 24
_MOST_CHARACTERS_A_TOKEN = 8
_SUFFIX_CHARACTERS = 1000


@dataclass(frozen=True)
class EditFacts:
    """What is known of a replayed edit, to judge its suggestion by."""

    typed: int  # characters that it typed, which count as keystrokes
    after_cursor: str  # on its line
    typed_next: str  # what came to stand between the cursor and that, by the time that the line was left
    unasked_edits: int = 0  # since the last request, by a plug-in that waits for a pause
    unasked_keystrokes: int = 0  # of those


@dataclass(frozen=True)
class StreamStep:
    """What has happened in a session since its last request."""

    events: Sequence[Event]  # the last of them is in the file that is asked about
    cursor: int


@dataclass(frozen=True)
class Ask:
    prompt: str
    max_tokens: int
    rest_of_line: str | None = None  # what the file really goes on with; without it, exactly max_tokens are asked for
    at: float | None = None  # when to send it; None for when its client's previous request ends
    priority: str | None = None
    deadline_ms: int = 0
    api_key: str | None = None
    suffix: str | None = None
    context_files: Sequence[tuple[str, str]] = ()
    slot: int | None = None  # llama-server's id_slot
    document: int | None = None  # the editing stream to ask on; `prompt` and `suffix` are then the whole text
    step: StreamStep | None = None  # on that stream, in place of the whole text
    connection: int = 0  # over gRPC, asks with the same number and key share a connection
    edit: EditFacts | None = None


@dataclass(frozen=True)
class Plan:
    """A client has one request at a time: when its next is due, it cancels the one that is still open."""

    clients: list[list[Ask]]
    warm_up: list[Ask] = field(default_factory=list)  # answered before the clock starts
    background: list[list[Ask]] = field(default_factory=list)  # runs beside the clients, and is not counted
    patience_s: float = 0  # if set, a request stays open beside its client's next ones until it has had this long


class Workloads:
    def __init__(
        self, texts: list[str], tokenizer: Tokenizer, seed: str, layout: Layout = Layout.PREFIX, model: str = ""
    ) -> None:
        self._texts, self._tokenizer, self._random = texts, tokenizer, random.Random(seed)
        self._layout, self._family = layout, choose_family("auto", model, tokenizer.vocabulary.control)
        if layout is Layout.MARKERS and not self._family:
            raise StartupError(f"{model} has no fill-in-the-middle markers; give another --model, or --layout suffix")

    def in_layout(self, layout: Layout) -> "Workloads":
        """It draws on the same random numbers. For a model without markers, the suffix goes in its field."""
        other = copy.copy(self)
        other._layout = layout
        return other

    def ask(
        self,
        prefix: str,
        suffix: str,
        max_tokens: int,
        rest_of_line: str | None = None,
        files: Sequence[tuple[str, str]] = (),
    ) -> Ask:
        if self._layout is Layout.PREFIX:
            return Ask(prefix, max_tokens, rest_of_line)
        if self._layout is Layout.MARKERS and self._family:
            return Ask(format_raw_fim(self._family, prefix, suffix, files), max_tokens, rest_of_line)
        return Ask(prefix, max_tokens, rest_of_line, suffix=suffix, context_files=files)

    def unrelated_ask(self, prompt_tokens: int, max_tokens: int, at: float | None = None) -> Ask:
        """In a layout with a suffix, that is the last quarter of the text."""
        text = self.prompt(prompt_tokens)
        cursor = len(text) if self._layout is Layout.PREFIX else len(text) - len(text) // 4
        return replace(self.ask(text[:cursor], text[cursor:], max_tokens), at=at)

    def text(self, characters: int) -> str:
        """At least so many, from the start of some line, and on into other files if need be."""
        text = self._some_tail(0)
        while len(text) < characters:
            text += self._some_tail(0)
        return text

    def prompt(self, tokens: int) -> str:
        text = self.text(_MOST_CHARACTERS_A_TOKEN * tokens)
        offsets = self._tokenizer.encode(text[: _MOST_CHARACTERS_A_TOKEN * tokens], markers=False).offsets
        return text[: offsets[:tokens][-1][1]]

    def unrelated(self, clients: int, requests: int, prompt_tokens: int, max_tokens: int) -> Plan:
        asks = [self.unrelated_ask(prompt_tokens, max_tokens) for _ in range(requests)]
        return Plan([asks[client::clients] for client in range(min(clients, requests))])

    def arriving(self, times: Sequence[float], prompt_tokens: int, max_tokens: int) -> Plan:
        return Plan([[self.unrelated_ask(prompt_tokens, max_tokens, at)] for at in times])

    def poisson(self, rate: float, seconds: float, burst: int = 1) -> list[float]:
        """Times of requests. With `burst`, that many come at once, at even intervals."""
        count = max(round(rate * seconds / burst), 1)
        if burst > 1:
            return [number * burst / rate for number in range(count) for _ in range(burst)]
        return sorted(self._random.uniform(0, seconds) for _ in range(count))  # Poisson, given the count

    def replay(self, trace: list[Arrival], speed: float, size: float, seconds: float | None) -> Plan:
        chosen = [each for each in trace if seconds is None or each.at / speed <= seconds]
        sizes = ((max(round(each.prompt_tokens * size), 1), max(each.output_tokens, 1), each.at) for each in chosen)
        return Plan([[self.unrelated_ask(prompt, output, at / speed)] for prompt, output, at in sizes])

    def typing(self, editors: int, keystrokes: int, context_tokens: int, interval_s: float) -> Plan:
        """Each editor opens a file, then types on in it. With no interval, it waits for every answer."""
        clients, openings = [], []
        for _ in range(editors):
            opening, *asks = itertools.islice(self._editor(context_tokens, keystrokes), keystrokes + 1)
            if interval_s:
                times = itertools.accumulate(interval_s * self._random.gammavariate(4, 1 / 4) for _ in asks)
                asks = [replace(ask, at=at) for ask, at in zip(asks, times, strict=True)]
            clients.append(asks)
            openings.append(opening)
        return Plan(clients, openings)

    def typing_at(self, times: Sequence[float], editors: int, context_tokens: int) -> Plan:
        """The editors take turns, and cancel nothing, or a server could seem to keep up without answering."""
        plan = self.typing(editors, -(-len(times) // editors), context_tokens, 0)
        asks = itertools.chain.from_iterable(zip(*plan.clients, strict=True))
        return Plan([[replace(ask, at=at)] for ask, at in zip(asks, times, strict=False)], plan.warm_up)

    def _editor(self, context_tokens: int, keystrokes: int) -> Iterator[Ask]:
        needed = 4 * context_tokens + 16 * keystrokes
        text = self._some_tail(needed)
        while len(text) < 3 * needed:
            text += self._some_tail(0)
        cursor = self._tokenizer.encode(text[:needed], markers=False).offsets[:context_tokens][-1][1]
        suffix = "\n" + text[-_SUFFIX_CHARACTERS:].partition("\n")[2]  # what is typed goes in above it
        while (cursor := cursor + self._random.randint(*_KEYS_A_REQUEST)) < len(text) - 1:
            typed, rest = text[text.rfind("\n", 0, cursor) + 1 : cursor], text[cursor : text.index("\n", cursor)]
            if typed.strip() and rest:  # no plug-in needs help with indentation, or with a finished line
                yield self.ask(text[:cursor], suffix, SUGGESTION_TOKENS, rest)
        raise StartupError("the files of --corpus have too little text to type")

    def _some_tail(self, wanted_length: int) -> str:
        """A file from one of its lines on, and that long if any file allows it."""
        texts = [text for text in self._texts if len(text) > wanted_length] if wanted_length else self._texts
        [text] = self._random.choices(texts or self._texts, [min(len(each), 50_000) for each in texts or self._texts])
        return text[text.rfind("\n", 0, self._random.randrange(max(len(text) - wanted_length, 1))) + 1 :]
