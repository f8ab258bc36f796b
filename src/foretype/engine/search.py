"""The search for a ranked list: the likeliest distinct completions that agree with the healed tail.

It is a beam search. Each round runs the model after a few paths, and every path is a sequence of its own in the batch.
A path is never likelier than its beginning, so one that has fallen behind the list's last entry is dropped for good.
If only a few of the paths that the beam passed over are still ahead of that entry at the end, they are followed too,
and the list is then exact. A round begins when the one before is complete, so the list does not depend on the load.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from foretype.engine.healing import Masks
from foretype.protocol.messages import MAX_LOGPROBS, Ranked, Request
from foretype.runner.plan import Sample, SampleRule
from foretype.text.transcript import Transcript
from foretype.text.vocabulary import Vocabulary, is_indentation

Path = tuple[int, ...]

_SPARE_WIDTH = 1  # paths in a round, beyond the length of the list
_EXTRA_BEAMS = 2  # the paths that are followed after the beam has ended, in all, as a multiple of its width


class _Node(NamedTuple):
    logprob: float
    path: Path
    transcript: Transcript


class Search:
    def __init__(self, request: Request, vocabulary: Vocabulary, masks: Callable[[bytes, bool], Masks]) -> None:
        assert request.ranked
        self._wanted = request.ranked
        self._masks = masks
        self._in_indentation = is_indentation(request.tail)
        self._width = self._wanted.count + _SPARE_WIDTH
        self._spare_paths = _EXTRA_BEAMS * self._width
        self._is_beam_over = False
        self._running = {Path(): _Node(0.0, (), Transcript(vocabulary, request.stopping, request.tail))}
        self._children: list[_Node] = []
        self._passed_over: list[_Node] = []
        self._found: list[_Node] = []  # the best first, each with another text
        # Of all the ways to spell the tail that have been seen. Probabilities are shares of it.
        self._tail_logprob = -math.inf if request.tail else 0.0

    def rules(self, path: Path) -> dict[str, SampleRule]:
        """The samples to take from the row after a path, by name."""
        # More than the width, as some end the text in the same way or leave it blank.
        alternatives = min(2 * self._width, MAX_LOGPROBS)
        rest = self._running[path].transcript.unspelled
        masks = self._masks(rest, self._in_indentation) if rest else Masks(None, None)
        rules = {"next": SampleRule(masks.agreeing, alternatives, greedy=True, ranks_allowed=True)}
        if masks.covering is not None:
            rules["covering"] = SampleRule(masks.covering, 0, greedy=True)
        return rules

    def spells_tail(self, path: Path) -> bool:
        """Whether the samples after this path need their probabilities by prefix."""
        return bool(self._running[path].transcript.unspelled)

    def advance(self, path: Path, samples: dict[str, Sample]) -> list[Path] | None:
        """Takes one path's samples. Once the round is complete, it gives the next one's paths, or none at the end."""
        node = self._running.pop(path)
        if "covering" in samples:
            covering = samples["covering"].logprob
            assert covering
            mass = covering.value - covering.given(len(node.transcript.unspelled))
            self._tail_logprob = float(np.logaddexp(self._tail_logprob, node.logprob + mass))
        following = samples["next"].logprob
        assert following
        for token, logprob in following.alternatives:
            self._consider(node, token, node.logprob + logprob)
        if self._running:
            return None
        self._running = {node.path: node for node in self._next_round()}
        return list(self._running)

    def results(self) -> list[Ranked]:
        ranked = [Ranked(list(node.path), min(math.exp(node.logprob - self._tail_logprob), 1)) for node in self._found]
        return [each for each in ranked if each.probability >= self._wanted.least_probability]

    def _consider(self, parent: _Node, token: int, logprob: float) -> None:
        if logprob < self._floor():
            return
        node = _Node(logprob, (*parent.path, token), parent.transcript.copy())
        node.transcript.push(token)
        if not node.transcript.finish:
            self._children.append(node)
        elif node.transcript.text.strip():
            worst_first = sorted([*self._found, node], key=_order, reverse=True)
            by_text = {bytes(each.transcript.text): each for each in worst_first}
            self._found = sorted(by_text.values(), key=_order)[: self._wanted.count]

    def _floor(self) -> float:
        """The least log-probability of a path that could still enter the list."""
        least = self._wanted.least_probability
        floor = self._tail_logprob + math.log(least) if least else -math.inf
        return max(floor, self._found[-1].logprob) if len(self._found) == self._wanted.count else floor

    def _next_round(self) -> list[_Node]:
        floor = self._floor()
        children = sorted((node for node in self._children if node.logprob >= floor), key=_order)
        self._children = []
        if children and not self._is_beam_over:
            self._passed_over += children[self._width :]
            return children[: self._width]
        self._is_beam_over = True
        left = children + [node for node in self._passed_over if node.logprob >= floor]
        self._passed_over = []
        self._spare_paths -= len(left)
        return left if self._spare_paths >= 0 else []


def _order(node: _Node) -> tuple[float, Path]:
    return -node.logprob, node.path
