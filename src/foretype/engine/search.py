"""The search for a ranked list of any text: the likeliest distinct completions that agree with the healed tail.

It is a beam search. A path is never likelier than its beginning, so one that has fallen behind the list's last entry is
dropped for good. If only a few of the paths that the beam passed over are still ahead of that entry at the end, they
are followed too, and the list is then exact.

Tokens that only spell the tail do not count towards `max_tokens`, and a run of spaces has countless spellings. So the
tokenizer's own spelling is always followed, and only a fixed number of paths go into the others.

A path that has ended after a letter or a digit gets one more row. It is an entry if the model would mostly end the word
there. Otherwise it goes on to finish the word.

With the rules that fit a suggestion to its place, a path shows only its whole words, and every path is an entry. That
has the probability of just those tokens that spell what it shows.
"""

import math
from codecs import utf_8_decode
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from foretype.engine.healing import Masks
from foretype.engine.ranked_list import BestEntries, Branch, Entry, Path, logprob_of
from foretype.protocol.messages import Request
from foretype.protocol.request import MAX_LOGPROBS, WORD_TOKENS, Logprob, Ranked
from foretype.runner.plan import Sample, SampleRule
from foretype.text.transcript import Transcript
from foretype.text.vocabulary import Vocabulary, is_indentation
from foretype.text.words import gist, is_inside_word

_SPARE_WIDTH = 1  # paths in a round, beyond the length of the list
_EXTRA_BEAMS = 2  # the paths that are followed after the beam has ended, in all, as a multiple of its width
_ENDING_BEAMS = 8  # likewise, the rows that tell whether a word has ended
_OTHER_STEMS = 24  # the paths that are followed inside the tail, in all, besides the tokenizer's own
_PLAUSIBLE = math.log(0.1)  # a token's probability, relative to the likeliest in its place


class Node(NamedTuple):
    """A path of the search."""

    logprob: float
    path: Path
    transcript: Transcript
    parent: "Node | None"
    size: int  # in bytes, of what it spells beyond the tail
    is_plausible: bool  # its last token is not far less likely than the likeliest in that place


class BeamSearch:
    def __init__(self, request: Request, vocabulary: Vocabulary, masks: Callable[[bytes, bool], Masks]) -> None:
        assert request.ranked
        ending = request.ending
        self._least_probability = request.ranked.least_probability
        self._before = request.ranked.before[-2:]
        self._vocabulary = vocabulary
        self._masks = masks
        self._in_indentation = is_indentation(request.tail)
        self._usual = tuple(request.stem)
        self._max_tokens, self._stop_tokens = ending.max_tokens, ending.stop_tokens
        self._is_trimmed = ending.fit is not None
        self._width = request.ranked.count + _SPARE_WIDTH
        self._spare_paths = _EXTRA_BEAMS * self._width
        self._spare_endings = _ENDING_BEAMS * self._width
        self._spare_stems = _OTHER_STEMS
        self._is_beam_over = False
        longer = ending if self._is_trimmed else replace(ending, max_tokens=ending.max_tokens + WORD_TOKENS)
        root = Node(0.0, (), Transcript(vocabulary, longer, request.tail), None, -len(request.tail), True)
        self._running = {Path(): root}
        self._samples: dict[Path, dict[str, Sample]] = {}  # of this round
        self._passed_over: list[Node] = []
        self._ended: list[Node] = []  # perhaps inside a word
        self._best = BestEntries(request.ranked, may_give_way=self._is_trimmed)
        # Of all the ways to spell the tail that have been seen. Probabilities are shares of it.
        self._tail_logprob = -math.inf if request.tail else 0.0

    def rules(self, path: Path) -> dict[str, SampleRule]:
        rest = self._running[path].transcript.unspelled
        masks = self._masks(rest, self._in_indentation) if rest else Masks(None, None)
        # Even for a short list, as many tokens end the text in the same way, or leave it blank.
        rules = {"next": SampleRule(masks.agreeing, MAX_LOGPROBS, greedy=True, ranks_allowed=True)}
        if masks.covering is not None:
            rules["covering"] = SampleRule(masks.covering, MAX_LOGPROBS, greedy=True, ranks_allowed=True)
        if self._is_usual(path) and len(path) < len(self._usual):
            rules["usual"] = SampleRule(np.array([self._usual[len(path)]], np.int64), 0, greedy=True)
        return rules

    def spells_tail(self, path: Path) -> bool:
        return bool(self._running[path].transcript.unspelled)

    def advance(self, path: Path, samples: dict[str, Sample], scored: Sequence[Logprob]) -> list[Branch] | None:
        self._samples[path] = samples
        if len(self._samples) < len(self._running):
            return None
        rows = [(node, self._samples.pop(node.path)) for node in self._running.values()]
        for node, row in rows:
            if "covering" in row:
                share = _logprob_of_covering(logprob_of(row["covering"]), len(node.transcript.unspelled))
                self._tail_logprob = float(np.logaddexp(self._tail_logprob, node.logprob + share))
        children = [child for node, row in rows for child in self._expand(node, row)]
        self._running = {node.path: node for node in self._next_round(children)}
        return list(map(Branch, self._running))

    def results(self) -> list[Ranked]:
        entries = [entry for entry in self._best.entries if entry.logprob >= self._least_logprob()]
        return [Ranked(list(entry.path), min(math.exp(entry.logprob - self._tail_logprob), 1)) for entry in entries]

    def _expand(self, parent: Node, row: dict[str, Sample]) -> list[Node]:
        """Offers its children to the list, and gives those that go on."""
        following = dict(logprob_of(row["next"]).alternatives)
        if "usual" in row:
            following.setdefault(row["usual"].token, logprob_of(row["usual"]).value)
        if self._has_ended(parent):
            following = self._end_or_finish_word(parent, following)
        likeliest = max(following.values(), default=0.0)
        children = []
        for token, logprob in following.items():
            # A plausible token matters even below the floor: it may show that its parent's last word is whole.
            is_plausible = logprob >= likeliest + _PLAUSIBLE
            if (is_plausible and self._is_trimmed) or parent.logprob + logprob >= self._floor():
                transcript = parent.transcript.copy()
                transcript.push(token)
                size = parent.size + len(self._vocabulary.pieces[token])
                child = Node(parent.logprob + logprob, (*parent.path, token), transcript, parent, size, is_plausible)
                if self._is_trimmed:
                    self._offer_whole_words(child)
                if not self._has_ended(child):
                    children.append(child)
                elif not self._is_trimmed:
                    self._note_end(child)
        return children

    def _has_ended(self, node: Node) -> bool:
        return node.transcript.finish is not None or node.transcript.count >= self._max_tokens

    def _note_end(self, node: Node) -> None:
        if node.path[-1] in self._stop_tokens or not self._is_inside_word(node, len(node.transcript.text), b"0"):
            self._offer(node)
        elif not node.transcript.finish or not self._is_inside_word(node, len(node.transcript.text), b" "):
            self._ended.append(node)  # and not one that a stop string has cut inside a word

    def _end_or_finish_word(self, node: Node, following: dict[int, float]) -> dict[int, float]:
        """Offers it if its last word is whole. Otherwise it gives those of the tokens that go on with the word."""
        pieces, end = self._vocabulary.pieces, len(node.transcript.text)
        in_word = {token: value for token, value in following.items() if self._is_inside_word(node, end, pieces[token])}
        if 2 * sum(map(math.exp, in_word.values())) < sum(map(math.exp, following.values())):
            self._offer(node)
            return {}
        return {} if node.transcript.finish else in_word

    def _is_inside_word(self, node: Node, end: int, more: bytes) -> bool:
        """About the place `end` bytes into its text, if `more` came after all that its tokens spell."""
        spelled = self._vocabulary.spell(node.path)
        place = len(spelled) - node.size + end
        before, size = utf_8_decode(spelled[len(spelled) - node.size : place], "replace", False)
        after = (spelled[place:] + more).decode(errors="surrogateescape")  # half a character may be a letter
        return size < end or is_inside_word(self._before + before, after)

    def _offer(self, node: Node) -> None:
        if node.logprob >= self._least_logprob():
            self._best.offer(Entry(node.logprob, node.path, node.path, _as_text(node.transcript.text)))

    def _offer_whole_words(self, node: Node) -> None:
        shown = node.transcript.text[: node.transcript.settled()]
        last, following = node, None
        while last.parent and last.parent.size >= len(shown):
            last, following = last.parent, last
        if following and not following.is_plausible:
            return  # an unlikely space or stop would make a word of any word's beginning
        more = b" " if node.path[-1] in self._stop_tokens else b"0"
        if shown and last.logprob >= self._floor() and not self._is_inside_word(node, len(shown), more):
            self._best.offer(Entry(last.logprob, last.path, node.path, _as_text(shown)))

    def _least_logprob(self) -> float:
        return self._tail_logprob + math.log(self._least_probability) if self._least_probability else -math.inf

    def _floor(self) -> float:
        """The least log-probability of a path that could still enter the list."""
        return max(self._least_logprob(), self._best.floor)

    def _next_round(self, children: list[Node]) -> list[Node]:
        children = self._worth_following(children)
        if children and not self._is_beam_over:
            beyond = iter(children)
            paths = list(islice(self._unblocked(beyond), self._width))
            for node in beyond:
                (paths if self._is_usual(node.path) else self._passed_over).append(node)
        else:
            self._is_beam_over = True
            self._passed_over += children
            # The ended paths come first, as their entries raise the floor.
            if paths := self._likeliest_ended():
                return paths
            paths = self._last_paths()
        self._spare_stems -= sum(map(self._is_other_stem, paths))
        return paths

    def _last_paths(self) -> list[Node]:
        """All that were passed over and could still enter, if those are few. Or some, to fill a short list."""
        paths = list(islice(self._unblocked(self._worth_following(self._passed_over)), self._spare_paths + 1))
        self._passed_over = []
        if len(paths) > self._spare_paths:
            if self._floor() > -math.inf:
                return []
            paths = paths[: min(self._width, self._spare_paths)]
        self._spare_paths -= len(paths)
        return paths

    def _likeliest_ended(self) -> list[Node]:
        """Those that would be in the list, or just behind it, if their last words were whole."""
        entries, chosen, waiting = self._best.entries, dict[str, Node](), []
        nodes = iter(self._worth_following(self._ended))
        for node in self._unblocked(nodes):
            ahead = len(chosen) + sum(entry.logprob >= node.logprob for entry in entries)
            if ahead >= self._width or len(chosen) >= self._spare_endings:
                waiting.append(node)
                break
            if chosen.setdefault(gist(_as_text(node.transcript.text)), node) is not node:
                waiting.append(node)
        self._ended = [*waiting, *nodes]
        self._spare_endings -= len(chosen)
        return list(chosen.values())

    def _worth_following(self, nodes: list[Node]) -> list[Node]:
        """The likeliest first."""
        floor = self._floor()
        nodes = sorted((node for node in nodes if node.logprob >= floor), key=lambda node: (-node.logprob, node.path))
        too_many = {node.path for node in list(filter(self._is_other_stem, nodes))[self._spare_stems :]}
        return [node for node in nodes if node.path not in too_many]

    def _unblocked(self, nodes: Iterable[Node]) -> Iterator[Node]:
        return (node for node in nodes if not self._best.is_blocked(_as_text(node.transcript.text), is_whole=False))

    def _is_usual(self, path: Path) -> bool:
        return path == self._usual[: len(path)]

    def _is_other_stem(self, node: Node) -> bool:
        return bool(node.transcript.unspelled) and not self._is_usual(node.path)


def _as_text(text: bytearray) -> str:
    return utf_8_decode(text, "replace", False)[0].replace("\r\n", "\n")


def _logprob_of_covering(covering: Logprob, rest: int) -> float:
    """Of all the tokens that reach the tail's end. Where `by_prefix` is too short to say, they are few."""
    if rest > len(covering.by_prefix):
        return float(np.logaddexp.reduce([logprob for _, logprob in covering.alternatives]))
    return covering.value - covering.given(rest)
