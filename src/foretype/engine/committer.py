"""Turns a step's samples into each sequence's new tokens, and its output for the gateway."""

from collections import Counter
from itertools import count

from foretype.engine.batcher import Batcher
from foretype.engine.draft_budget import DraftBudget
from foretype.engine.proposals import NOTHING
from foretype.engine.proposer import DraftProposer
from foretype.engine.sequence import Part, Sequence
from foretype.engine.step import ORDINARY
from foretype.kv import BLOCK_TOKENS, common_length
from foretype.protocol.messages import Output
from foretype.protocol.request import Logprob
from foretype.runner.plan import Sample, StepResult
from foretype.text.transcript import FinishReason
from foretype.text.vocabulary import Vocabulary

NamedSamples = dict[str, int]  # one row's, each by its number in the step
_NO_TOKEN = -1
_LINE_BREAK = ord("\n")


class Committer:
    def __init__(
        self,
        batcher: Batcher,
        vocabulary: Vocabulary,
        proposer: DraftProposer | None,
        budget: DraftBudget,
        counters: Counter[str],
    ) -> None:
        self._batcher = batcher
        self._vocabulary = vocabulary
        self._proposer = proposer
        self._budget = budget
        self._counters = counters

    def commit(self, parts: list[Part], result: StepResult) -> list[tuple[Sequence, Output]]:
        outputs = []
        first_row = first_sample = generated = 0
        for part in parts:
            if not part.is_void and (output := self._commit_part(part, result, first_row, first_sample)):
                root = part.sequence.parent or part.sequence
                if root.transcript.finish or not root.has_reported:
                    self._complete_output(root, output)
                outputs.append((root, output))
                generated += len(output.tokens)
            first_row += part.wanted
            first_sample += sum(map(len, part.rule_names)) if part.rule_names else part.wanted
        self._counters["generated_tokens"] += generated
        return outputs

    def _commit_part(self, part: Part, result: StepResult, first_row: int, first_sample: int) -> Output | None:
        sequence = part.sequence
        sequence.parts_in_flight.remove(part)
        sequence.still_since = None
        prompt_left = sequence.prompt_length - sequence.computed
        sequence.computed += part.count
        if prompt_left > 0:
            self._counters["prompt_tokens_computed"] += min(part.count, prompt_left)

        output = None
        if part.rule_names:
            output = self._commit_with_rules(part, result, first_row, _name_samples(part.rule_names, first_sample))
        elif part.reaches_end:
            output = self._extend(part, result, first_row, first_sample)
        # Indexing a block costs about as much as the rest of this, so an answer's block waits until it is full.
        table = sequence.table  # None if a search has set it aside
        if table and (prompt_left > 0 or sequence.computed // BLOCK_TOKENS > table.length // BLOCK_TOKENS):
            self._batcher.publish_kv(sequence)
        return output

    def _extend(self, part: Part, result: StepResult, row: int, sample: int) -> Output:
        sequence = part.sequence
        output = _new_output(sequence)
        self._accept(sequence, part.draft, result, output, row, sample)
        if output.tokens:  # the last of them is computed in the next step even if it was drafted, for its logits
            sequence.computed = len(sequence.tokens) - 1
        if part.draft or sequence.proposal is not NOTHING:
            self._review_draft(part, output.tokens)
        return output

    def _accept(
        self, sequence: Sequence, draft: list[int], result: StepResult, output: Output, row: int, sample: int
    ) -> None:
        """Takes the ordinary samples of row after row, for as long as they equal the draft."""
        transcript, index = sequence.transcript, 0
        while not transcript.finish:
            if sequence.needs_rankings:
                self._remember_ranking(sequence, result, row + index)
            token = result.tokens[sample + index]
            _push(sequence, output, token, result.logprobs.get(sample + index) if result.logprobs else None)
            if index == len(draft) or token != draft[index]:
                return
            index += 1

    def _remember_ranking(self, sequence: Sequence, result: StepResult, row: int) -> None:
        # A ranking takes longer than all else for a token, and few users type on beyond a suggestion's first line.
        if self._proposer and _LINE_BREAK not in sequence.transcript.text.lstrip():
            self._proposer.remember_ranking(sequence, result.ranking(row))
        else:
            sequence.needs_rankings = False

    def _commit_with_rules(
        self, part: Part, result: StepResult, first_row: int, rows: list[NamedSamples]
    ) -> Output | None:
        """For a part that scores the prompt, heals its tail, or belongs to a search."""
        sequence = part.sequence
        if sequence.scores is not None:
            scored = max(min(sequence.computed, sequence.scored.stop) - sequence.reusable, 0)
            sequence.scores += [result.logprobs[row[ORDINARY]] for row in rows[:scored]]
            rows, first_row = rows[scored:], first_row + scored
        if not part.reaches_end:
            return None
        if sequence.search:
            return self._search(sequence, {name: result.sample(number) for name, number in rows[0].items()})
        if sequence.healing:
            return self._heal(part, result, first_row, rows)
        return self._extend(part, result, first_row, rows[0][ORDINARY])

    def _search(self, sequence: Sequence, samples: dict[str, Sample]) -> Output | None:
        root, search = sequence.root, sequence.search
        assert search
        if not self._batcher.features.decodes:
            sequence.computed -= 1  # the decode worker searches, from the logits of the prompt's last token
            return _new_output(sequence)
        self._batcher.set_aside(sequence)
        branches = search.advance(sequence.path, samples, sequence.scores or ())
        if branches is None:
            return None
        root.branches = [root.branch(each, self._vocabulary) for each in branches]
        if branches:
            return None
        output = _new_output(root)
        output.ranked = search.results()
        for token in output.ranked[0].tokens if output.ranked else ():
            _push(root, output, token, None)
        root.transcript.finish = root.transcript.finish or FinishReason.STOP  # the list may be empty
        return output

    def _heal(self, part: Part, result: StepResult, first_row: int, rows: list[NamedSamples]) -> Output | None:
        """Takes the trial stem off the sequence, and puts on the spelling or the next trial stem."""
        sequence, healing = part.sequence, part.sequence.healing
        assert healing
        stem = sequence.stem
        in_cache = [*stem, *part.draft]
        first_samples = [result.tokens[next(iter(row.values()))] for row in rows]
        on_device = [*stem, *first_samples[: common_length(part.draft, first_samples) + 1]]
        if self._proposer:
            self._proposer.remember_ranking(sequence, result.ranking(first_row))

        samples_by_stem = {
            (*stem, *part.draft[:index]): {name: result.sample(number) for name, number in row.items()}
            for index, row in enumerate(rows)
            if ORDINARY not in row
        }
        spelling = healing.advance(samples_by_stem)
        del sequence.tokens[healing.start :]
        sequence.copies.rewind(healing.start)
        output = None
        if spelling is None:
            sequence.tokens += healing.need.stem
        else:
            sequence.healing = None
            output = _new_output(sequence)
            output.forced = spelling.forced
            for token, logprob in spelling.tokens:
                _push(sequence, output, token, logprob)
            # If the draft began with this spelling, the rows after it are the answer's next tokens.
            used = len(output.tokens) - len(stem)
            if used >= 0 and in_cache[: len(output.tokens)] == output.tokens and ORDINARY in rows[used]:
                self._accept(sequence, part.draft[used:], result, output, first_row + used, rows[used][ORDINARY])

        spelled = sequence.tokens[healing.start :]
        sequence.computed = min(healing.start + common_length(in_cache, spelled), len(sequence.tokens) - 1)
        if sequence.parts_in_flight and (sequence.healing or spelled != on_device):
            # The next step has gone on from the wrong tokens, and overwrites the KV from the last of them on.
            sequence.disown_step()
            sequence.computed = min(sequence.computed, healing.start + len(on_device) - 1)
        if output:
            self._review_draft(part, output.tokens[len(stem) :])
        return output

    def _review_draft(self, part: Part, new: list[int]) -> None:
        sequence = part.sequence
        if sequence.proposal is not NOTHING:
            # No row is needed after a token that is too unlikely, so drafting even the right one was a miss.
            was_cut = sequence.transcript.finish and sequence.request.ending.min_confidence
            self._budget.learn(sequence.proposal, [*new[:-1], _NO_TOKEN] if was_cut else new)
            sequence.proposal = NOTHING
        if part.draft:
            self._counters["drafted_tokens"] += len(part.draft)
            self._counters["accepted_tokens"] += common_length(part.draft, new[:-1])

    def _complete_output(self, sequence: Sequence, output: Output) -> None:
        """Adds what only a first or a last output has."""
        if sequence.transcript.finish:
            output.done = True
            sequence.disown_step()
            if self._proposer:
                self._proposer.remember_answer(sequence)
        if not sequence.has_reported:
            output.cached_tokens, output.handoff_s = sequence.cached_tokens, sequence.handoff_s
            output.handoff_failed = sequence.handoff_failed
            output.prompt_logprobs, sequence.scores = sequence.scores, None
            sequence.has_reported, sequence.suspect = True, False


def _name_samples(rule_names: list[list[str]], first_sample: int) -> list[NamedSamples]:
    numbers = count(first_sample)
    return [{name: next(numbers) for name in names} for names in rule_names]


def _new_output(sequence: Sequence) -> Output:
    return Output(sequence.request.attempt, sequence.transcript.total, [], [] if sequence.reports_logprobs else None)


def _push(sequence: Sequence, output: Output, token: int, logprob: Logprob | None) -> None:
    sequence.tokens.append(token)
    sequence.transcript.push(token, logprob)
    output.tokens.append(token)
    if output.logprobs is not None and logprob:
        output.logprobs.append(logprob)
