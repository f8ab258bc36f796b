"""The search for a ranked list: the likeliest distinct completions that agree with the healed tail.

It is a beam search. Each round runs the model after a few paths, and every path is a sequence of its own in the batch.
A path is never likelier than its beginning, so one that has fallen behind the list's last entry is dropped for good.
If only a few of the paths that the beam passed over are still ahead of that entry at the end, they are followed too,
and the list is then exact. A round begins when the one before is complete, so the list does not depend on the load.

Tokens that only spell the tail do not count towards `max_tokens`, and a run of spaces has countless spellings. So the
tokenizer's own spelling is always followed, and only a fixed number of paths go into the others.
"""

import math
from collections.abc import Callable

import numpy as np

from foretype.engine.healing import Masks
from foretype.engine.ranked_list import BestEntries, Node, Path
from foretype.protocol.messages import Request
from foretype.protocol.request import MAX_LOGPROBS, Logprob, Ranked
from foretype.runner.plan import Sample, SampleRule
from foretype.text.transcript import Transcript
from foretype.text.vocabulary import Vocabulary, is_indentation

_SPARE_WIDTH = 1  # paths in a round, beyond the length of the list
_EXTRA_BEAMS = 2  # the paths that are followed after the beam has ended, in all, as a multiple of its width
_OTHER_STEMS = 24  # the paths that are followed inside the tail, in all, besides the tokenizer's own
_PLAUSIBLE = math.log(0.1)  # a token's probability, relative to the likeliest in its place


class Search:
    def __init__(self, request: Request, vocabulary: Vocabulary, masks: Callable[[bytes, bool], Masks]) -> None:
        assert request.ranked
        self._least_probability = request.ranked.least_probability
        self._pieces = vocabulary.pieces
        self._masks = masks
        self._in_indentation = is_indentation(request.tail)
        self._usual = tuple(request.stem)
        self._width = request.ranked.count + _SPARE_WIDTH
        self._spare_paths = _EXTRA_BEAMS * self._width
        self._spare_stems = _OTHER_STEMS
        self._is_beam_over = False
        transcript = Transcript(vocabulary, request.ending, request.tail)
        self._running = {Path(): Node(0.0, (), transcript, None, -len(request.tail), True)}
        self._samples: dict[Path, dict[str, Sample]] = {}  # of this round
        self._passed_over: list[Node] = []
        self._best = BestEntries(request)
        # Of all the ways to spell the tail that have been seen. Probabilities are shares of it.
        self._tail_logprob = -math.inf if request.tail else 0.0

    def rules(self, path: Path) -> dict[str, SampleRule]:
        """The samples to take from the row after a path, by name."""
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
        """Whether the samples after this path need their probabilities by prefix."""
        return bool(self._running[path].transcript.unspelled)

    def advance(self, path: Path, samples: dict[str, Sample]) -> list[Path] | None:
        """Takes one path's samples. Once the round is complete, it gives the next one's paths, or none at the end."""
        self._samples[path] = samples
        if len(self._samples) < len(self._running):
            return None
        rows = [(node, self._samples.pop(node.path)) for node in self._running.values()]
        for node, row in rows:
            if "covering" in row:
                share = _logprob_of_covering(_logprob(row["covering"]), len(node.transcript.unspelled))
                self._tail_logprob = float(np.logaddexp(self._tail_logprob, node.logprob + share))
        children = [child for node, row in rows for child in self._expand(node, row)]
        self._running = {node.path: node for node in self._next_round(children)}
        return list(self._running)

    def results(self) -> list[Ranked]:
        entries = [entry for entry in self._best.entries if entry.logprob >= self._least_logprob()]
        return [Ranked(list(entry.path), min(math.exp(entry.logprob - self._tail_logprob), 1)) for entry in entries]

    def _expand(self, parent: Node, row: dict[str, Sample]) -> list[Node]:
        """Offers its children to the list, and gives those that go on."""
        following = dict(_logprob(row["next"]).alternatives)
        if "usual" in row:
            following.setdefault(row["usual"].token, _logprob(row["usual"]).value)
        likeliest = max(following.values(), default=0.0)
        children = []
        for token, logprob in following.items():
            # A plausible token matters even below the floor: it may show that its parent's last word is whole.
            is_plausible = logprob >= likeliest + _PLAUSIBLE
            if is_plausible or parent.logprob + logprob >= self._floor():
                transcript = parent.transcript.copy()
                transcript.push(token)
                size = parent.size + len(self._pieces[token])
                child = Node(parent.logprob + logprob, (*parent.path, token), transcript, parent, size, is_plausible)
                self._best.offer(child, self._least_logprob())
                if not transcript.finish:
                    children.append(child)
        return children

    def _least_logprob(self) -> float:
        return self._tail_logprob + math.log(self._least_probability) if self._least_probability else -math.inf

    def _floor(self) -> float:
        """The least log-probability of a path that could still enter the list."""
        return max(self._least_logprob(), self._best.floor)

    def _next_round(self, children: list[Node]) -> list[Node]:
        children = self._worth_following(children)
        if children and not self._is_beam_over:
            beam, beyond = children[: self._width], children[self._width :]
            self._passed_over += [node for node in beyond if not self._is_usual(node.path)]
            paths = beam + [node for node in beyond if self._is_usual(node.path)]
        else:
            self._is_beam_over = True
            paths = self._worth_following(children + self._passed_over)
            self._passed_over = []
            self._spare_paths -= len(paths)
            if self._spare_paths < 0:
                return []
        self._spare_stems -= sum(map(self._is_other_stem, paths))
        return paths

    def _worth_following(self, nodes: list[Node]) -> list[Node]:
        """The likeliest first."""
        floor = self._floor()
        nodes = sorted((node for node in nodes if node.logprob >= floor), key=lambda node: (-node.logprob, node.path))
        too_many = {node.path for node in list(filter(self._is_other_stem, nodes))[self._spare_stems :]}
        return [node for node in nodes if node.path not in too_many]

    def _is_usual(self, path: Path) -> bool:
        return path == self._usual[: len(path)]

    def _is_other_stem(self, node: Node) -> bool:
        return bool(node.transcript.unspelled) and not self._is_usual(node.path)


def _logprob(sample: Sample) -> Logprob:
    assert sample.logprob
    return sample.logprob


def _logprob_of_covering(covering: Logprob, rest: int) -> float:
    """Of all the tokens that reach the tail's end. Where `by_prefix` is too short to say, they are few."""
    if rest > len(covering.by_prefix):
        return float(np.logaddexp.reduce([logprob for _, logprob in covering.alternatives]))
    return covering.value - covering.given(rest)
