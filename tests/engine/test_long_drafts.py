"""A next-edit model rewrites a region of its prompt. The model here follows a script, so that the edit is known."""

import random
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from foretype.engine.batcher import Features
from foretype.engine.draft_budget import DraftBudget
from foretype.engine.engine import Engine
from foretype.engine.ngrams import CopyTracker
from foretype.kernels.backend import Capacity
from foretype.kv.state_layout import StateLayout
from foretype.model.checkpoint import Checkpoint
from foretype.protocol.request import StopConditions
from foretype.protocol.step_timer import StepTimer
from foretype.runner.host import HostRunner
from foretype.text.prompt import text_prompt
from foretype.text.tokenizer import Tokenizer
from support import checkpoints
from support.engines import add, generate, make_request, step
from support.runners import OverlappingRunner

REGION_TOKENS = 350
NEW_LINE = "total = weigh(box, 3)\n"
DEVICES = {  # the runner, its rows for a step, and the times of a small model
    "cpu": (HostRunner, 128, (0.012, 0.0012)),
    "gpu": (OverlappingRunner, 2048, (0.0025, 6e-6)),
}


class ScriptedBackend:
    name = layout = memory = None
    states = StateLayout()

    def __init__(self, script, vocabulary):
        self.script, self.vocabulary = script, vocabulary

    def forward(self, spans, requests):
        [span] = spans
        end = span.start + len(span.tokens) + 1
        following = [self.script[min(place, len(self.script) - 1)] for place in range(end - span.wanted, end)]
        logits = np.zeros((span.wanted, self.vocabulary), np.float32)
        logits[np.arange(span.wanted), following] = 1
        return logits

    def wait(self):
        pass


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint(checkpoints.SMOL))


def rewrite(tokenizer, device, edit, seed):
    """The number of steps, from the one that ends the prompt."""

    def encode(text):
        return text_prompt(tokenizer, text, heal=False).tokens

    chance = random.Random(seed)
    name = chance.choice(["argparse", "calendar", "configparser", "difflib", "pprint", "shutil", "tarfile"])
    lines = Path(sysconfig.get_path("stdlib"), f"{name}.py").read_text().splitlines(keepends=True)
    first = last = chance.randrange(100, len(lines) - 200)
    while len(encode("".join(lines[first:last]))) < REGION_TOKENS:
        last += 1
    region = lines[first:last]
    at = chance.choice([number for number, line in enumerate(region) if line.strip()][2:-2])
    new = region[at][: -len(region[at].lstrip())] + NEW_LINE
    edited = region[:at] + {"change": [new], "insert": [new, region[at]], "delete": []}[edit] + region[at + 1 :]
    prompt = encode(
        "".join([*lines[first - 40 : first], "<region>\n", *region, "</region>\n", *lines[last : last + 20]])
    )
    prompt += encode("Rewritten:\n<region>\n")
    answer = [*encode("".join(edited)), 0]

    kind, step_tokens, times = DEVICES[device]
    capacity = Capacity(4096, step_tokens, 4, 128)
    engine = Engine(tokenizer.vocabulary, capacity, Features(), StepTimer(*times))
    engine.runner = kind(ScriptedBackend(prompt + answer, len(tokenizer.vocabulary.pieces)), capacity)
    request = make_request(prompt, ending=StopConditions(1000, 1000, stop_tokens=(0,)))
    assert generate(engine, request) == [answer]
    return engine.counters["steps"] - (len(prompt) - 1) // step_tokens


@pytest.mark.parametrize(("edit", "most"), [("change", 25), ("insert", 28), ("delete", 18)])
@pytest.mark.parametrize("device", DEVICES)
def test_a_rewrite_with_one_edited_line_takes_few_steps(tokenizer, device, edit, most):
    assert max(rewrite(tokenizer, device, edit, seed) for seed in range(8)) <= most


def test_a_draft_keeps_its_limit_after_the_step_before_has_missed(tokenizer, monkeypatch):
    # Hit rates stay high, as when other sequences' drafts hold in the same step.
    monkeypatch.setattr("foretype.engine.draft_budget._first_hit_rate", lambda _: 1.0)
    monkeypatch.setattr("foretype.engine.draft_budget._LEARNING_RATE", 0)
    pieces = tokenizer.vocabulary.pieces
    region = random.Random(0).sample([token for token in range(1000, 40_000) if b"\n" not in pieces[token]], 3000)
    region[1520] = pieces.index(b"\n")  # the answer cuts this line short, so the copy is found again at once
    prompt, answer = [*region, *region[:8]], region[8:1500] + region[1520:]
    capacity = Capacity(8192, 2048, 4, 256)
    engine = Engine(tokenizer.vocabulary, capacity, Features(), StepTimer(1.0, 1e-6))
    engine.runner = OverlappingRunner(ScriptedBackend(prompt + answer, len(pieces)), capacity)
    add(engine, make_request(prompt, ending=StopConditions(len(answer), len(answer))))
    drafts = []
    while engine.batcher.sequences or engine.in_flight:
        if planned := step(engine):
            drafts += [len(part.draft) for part in planned.parts]
    assert max(drafts) == 256


def test_only_a_large_batch_on_a_quick_device_searches_in_turns():
    def search_every(sequences, *times):
        return (
            DraftBudget(StepTimer(*times), Capacity(4096, 2048, 256, 1), ()).limits(sequences, sequences).search_every
        )

    assert search_every(256, *DEVICES["gpu"][2]) == 8
    assert search_every(32, *DEVICES["gpu"][2]) == search_every(256, 0.04, 6e-5) == 1
    assert search_every(256, *DEVICES["cpu"][2]) == 1


def test_a_sequence_that_searches_in_turns_finds_its_copy_a_little_late(tokenizer, monkeypatch):
    source = list(range(1000, 1200))
    answer = [*range(2000, 2080), *source[:120], 0]
    search, searches = CopyTracker._search, []
    monkeypatch.setattr(CopyTracker, "_search", lambda *arguments: searches.append(search(*arguments)))

    def steps_and_searches(step_s):
        searches.clear()
        capacity = Capacity(4096, 2048, 4, 128)
        engine = Engine(tokenizer.vocabulary, capacity, Features(), StepTimer(step_s, step_s / 400))
        engine.runner = OverlappingRunner(ScriptedBackend(source + answer, len(tokenizer.vocabulary.pieces)), capacity)
        request = make_request(source, ending=StopConditions(1000, 1000, stop_tokens=(0,)))
        assert generate(engine, request) == [answer]
        return engine.counters["steps"], len(searches)

    steps, every_step = steps_and_searches(2.5e-3)
    more_steps, in_turns = steps_and_searches(2.5e-3 / 200)  # as if 200 sequences shared each step
    assert steps <= more_steps <= steps + 8 < 110 and in_turns < every_step / 5
