"""The search for the best phrases of a list. A phrase's score is its probability after the prompt, times its count.

It walks the tree of the phrases' tokens, the most promising nodes first. No phrase is likelier than its beginning, so a
node is dropped for good once even its largest count could not bring it into the list. A short list is searched until no
node is left, which is exact. In a long one, a node is also dropped if it is unlikely to get there.

Where a phrase is the beginning of others, its probability leaves out that of going on into them. Otherwise "10" could
never beat "1".
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foretype.engine.ranked_list import BestEntries, Branch, Entry, Path, logprob_of
from foretype.phrases.index import Candidates
from foretype.protocol.messages import Request
from foretype.protocol.request import MAX_GIVEN_PHRASES, MAX_LOGPROBS, Logprob, Ranked
from foretype.runner.plan import MAX_RULES, Sample, SampleRule
from foretype.text.vocabulary import Vocabulary

_TOKEN_COST = 2.0  # in log-probability: what each further token of a node's best phrase is expected to take away
_DOUBT = 2.5  # a node of a long list is dropped if what it promises is this far behind the list's last entry
_SPARE_WIDTH = 3  # nodes in a round, beyond the length of the list
_ROUNDS = 10  # after which a long list's search ends if it has enough entries
_MOST_ROUNDS = 48
_LONGEST_RUN = 8  # tokens that all of a node's phrases go on with, and that are scored in one step
_LEAST_SHARE = 1e-6  # that is left to a phrase by the longer ones, since a difference near 0 is mostly rounding


class _Node(NamedTuple):
    """The phrases that begin with a path. They are picked out of its parent's only if it is run."""

    promise: float  # the score that its best phrase is expected to have
    bound: float  # none of its phrases has a higher one
    logprob: float  # of its path
    path: Path
    parent: "_Fork"
    groups: int | NDArray[np.bool_]  # its parent's one group that it is, or a mask of several
    own_weight: float | None = None  # of the phrase that ends with its path, if others go on from there


class _Fork(NamedTuple):
    """Phrases, grouped by the token that follows their common path."""

    phrases: NDArray[np.intp]
    groups: NDArray[np.intp]  # of each phrase
    # These have an item for each group. Weights are -inf where there is no such phrase.
    tokens: NDArray[np.int64]
    ending_weights: NDArray[np.float32]  # of the phrase that ends with that token
    best_weights: NDArray[np.float32]  # of those that go on after it
    promises: NDArray[np.float32]  # likewise, less the cost of their further tokens
    batches: list[NDArray[np.intp]]  # of groups. A row gives the likeliest tokens of each.


class PhraseSearch:
    def __init__(self, request: Request, vocabulary: Vocabulary, candidates: Candidates) -> None:
        assert request.ranked and request.ranked.phrases
        self._asked = request.ranked
        self._lead = int(request.ranked.phrases.after_space)
        self._vocabulary = vocabulary
        self._candidates = candidates
        self._is_exact = candidates.list_size <= MAX_GIVEN_PHRASES
        self._best = BestEntries(request.ranked)
        self._rounds = 0
        self._waiting: list[_Node] = []
        self._results: dict[Path, tuple[dict[str, Sample], float]] = {}  # of this round
        lengths = candidates.lengths
        root = self._fork(np.flatnonzero((lengths > 0) & (lengths <= request.ending.room)), 0)
        self._running = {Path(): (_Node(0.0, 0.0, 0.0, (), root, 0), root)}

    def rules(self, path: Path) -> dict[str, SampleRule]:
        _, fork = self._running[path]
        rules = {
            str(number): SampleRule(fork.tokens[batch], min(len(batch), MAX_LOGPROBS), greedy=True, ranks_allowed=True)
            for number, batch in enumerate(fork.batches)
        }
        return rules or {"unused": SampleRule(None, None, greedy=True)}  # no phrase begins with what was typed

    def spells_tail(self, path: Path) -> bool:
        return False

    def advance(self, path: Path, samples: dict[str, Sample], scored: Sequence[Logprob]) -> list[Branch] | None:
        self._results[path] = samples, sum(each.value for each in scored)
        if len(self._results) < len(self._running):
            return None
        for each, (node, fork) in self._running.items():
            samples, run_logprob = self._results.pop(each)
            self._expand(node._replace(path=each, logprob=node.logprob + run_logprob), fork, samples)
        self._running = dict(map(self._start, self._next_round()))
        return [Branch(each, len(each) - len(node.path)) for each, (node, _) in self._running.items()]

    def results(self) -> list[Ranked]:
        entries = self._best.entries
        total = float(np.logaddexp.reduce([entry.logprob for entry in entries]))
        ranked = [Ranked(list(entry.path), math.exp(entry.logprob - total), is_phrase=True) for entry in entries]
        return [each for each in ranked if each.probability >= self._asked.least_probability]

    def _start(self, node: _Node) -> tuple[Path, tuple[_Node, _Fork]]:
        """Its path is lengthened by the tokens that leave no choice."""
        candidates, parent, path = self._candidates, node.parent, node.path
        is_own = parent.groups == node.groups if isinstance(node.groups, int) else node.groups[parent.groups]
        phrases = parent.phrases[is_own]
        phrases = phrases[candidates.lengths[phrases] > len(path)]
        if node.own_weight is None:
            starts, shortest = candidates.starts[phrases], int(candidates.lengths[phrases].min())
            for position in range(len(path), min(len(path) + _LONGEST_RUN, shortest - 1)):
                tokens = candidates.tokens[starts + position]
                if (tokens != tokens[0]).any():
                    break
                path = (*path, int(tokens[0]))
        return path, (node, self._fork(phrases, len(path)))

    def _fork(self, phrases: NDArray[np.intp], depth: int) -> _Fork:
        candidates = self._candidates
        tokens, groups = _distinct(candidates.tokens[candidates.starts[phrases] + depth])
        further, weights = candidates.lengths[phrases] - (depth + 1), candidates.weights[phrases]
        longer = np.where(further > 0, weights, -np.inf)
        maxima = np.full((3, len(tokens)), -np.inf, np.float32)
        np.maximum.at(maxima[0], groups, np.where(further > 0, -np.inf, weights))
        np.maximum.at(maxima[1], groups, longer)
        np.maximum.at(maxima[2], groups, longer - np.float32(_TOKEN_COST) * further.astype(np.float32))
        batches = _batches(np.maximum(maxima[0], maxima[2]))
        return _Fork(phrases, groups, tokens, maxima[0], maxima[1], maxima[2], batches)

    def _expand(self, node: _Node, fork: _Fork, samples: dict[str, Sample]) -> None:
        """Offers the phrases that end with the next token, and makes a node of each group that goes on."""
        values = np.empty(len(fork.tokens))  # each token's log-probability, or a bound on it if it was not reported
        is_known = np.zeros(len(fork.tokens), bool)
        for number, batch in enumerate(fork.batches):
            tokens, logprobs = zip(*logprob_of(samples[str(number)]).alternatives, strict=True)
            values[batch] = logprobs[-1]
            places = np.searchsorted(fork.tokens, tokens)
            values[places], is_known[places] = logprobs, True
        if node.own_weight is not None:
            share = max(1 - np.exp(values[is_known]).sum(), _LEAST_SHARE)
            self._offer(node.logprob + math.log(share) + node.own_weight, node.path)

        values += node.logprob
        bounds = values + np.maximum(fork.ending_weights, fork.best_weights)
        promises = values + np.maximum(fork.ending_weights, fork.promises)
        could_enter = bounds >= self._best.floor
        for group in np.flatnonzero(is_known & could_enter).tolist():
            longer, ending_weight = (*node.path, int(fork.tokens[group])), float(fork.ending_weights[group])
            if fork.best_weights[group] == -math.inf:
                self._offer(float(bounds[group]), longer)
            else:
                own_weight = ending_weight if ending_weight > -math.inf else None
                scores = float(promises[group]), float(bounds[group]), float(values[group])
                self._waiting.append(_Node(*scores, longer, fork, group, own_weight))
        if (unknown := ~is_known & could_enter).any():  # the same row is run again for these
            scores = float(promises[unknown].max()), float(bounds[unknown].max()), node.logprob
            self._waiting.append(_Node(*scores, node.path, fork, unknown))

    def _offer(self, score: float, path: Path) -> None:
        if score >= self._best.floor:
            self._best.offer(Entry(score, path, path, self._text_of(path)))

    def _text_of(self, path: Path) -> str:
        return self._vocabulary.spell(path)[self._lead :].decode(errors="ignore")

    def _next_round(self) -> list[_Node]:
        self._rounds += 1
        floor = self._best.floor
        nodes = [node for node in self._waiting if node.bound >= floor]
        if not self._is_exact:
            if self._rounds >= (_ROUNDS if floor > -math.inf else _MOST_ROUNDS):
                return []
            nodes = [node for node in nodes if node.promise + _DOUBT >= floor]
        nodes.sort(key=lambda node: (node.promise, node.path))
        chosen: list[_Node] = []
        while nodes and len(chosen) < self._asked.count + _SPARE_WIDTH:
            node = nodes.pop()
            if not self._best.is_blocked(self._text_of(node.path), is_whole=False):
                chosen.append(node)
        self._waiting = nodes
        return chosen


def _distinct(tokens: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
    """As np.unique with its inverse. Sorting a million tokens would hold the worker up, so many are counted instead."""
    if len(tokens) < 4096:
        distinct, places = np.unique(tokens, return_inverse=True)
        return distinct.astype(np.int64), places
    is_present = np.bincount(tokens) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[tokens]


def _batches(promises: NDArray[np.float32]) -> list[NDArray[np.intp]]:
    """Of a few groups, every token is reported. Of many, the more promising compete with fewer others."""
    if len(promises) <= MAX_LOGPROBS:
        return [np.arange(len(promises))] if len(promises) else []
    order = np.argsort(-promises, kind="stable")
    if len(promises) <= MAX_RULES * MAX_LOGPROBS:
        ends = np.arange(MAX_LOGPROBS, len(promises), MAX_LOGPROBS)
    else:
        ends = np.geomspace(MAX_LOGPROBS, len(promises), MAX_RULES)[:-1].astype(int)
    return [np.sort(batch) for batch in np.split(order, ends)]
