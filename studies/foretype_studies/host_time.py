"""How long a GPU would wait for the host. A worker's real loop and engine run over a device that only sleeps."""

import asyncio
import gc
import itertools
import time
from collections import Counter
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
import uvloop
from numpy.typing import NDArray

from foretype.bench.results import Results
from foretype.bench.workloads import Workloads
from foretype.engine.batcher import Features
from foretype.engine.engine import Engine
from foretype.engine.sequence import Sequence
from foretype.engine.step import Step
from foretype.kv import blocks_for
from foretype.model.checkpoint import Checkpoint
from foretype.model.spec import parse_model
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import Message, Request, encode
from foretype.protocol.request import Priority, SamplingParams, StopConditions
from foretype.protocol.step_timer import StepTimer
from foretype.runner.base import Capacity
from foretype.startup.service import freeze_heap
from foretype.text.prompt import text_prompt
from foretype.text.tokenizer import Tokenizer
from foretype.worker.loop import StepLoop
from foretype_studies.sleeping_runner import STEP_S, TOKEN_S, SleepingRunner

_PROMPT_TOKENS = 1024
_SCRIPT_TOKENS = 2048
_SHORT_ANSWER = 24
_WARM_UP_STEPS, _STEPS = 30, 100
_GATEWAYS, _TENANTS = 4, 16


class _Reading(NamedTuple):
    wall_s: float
    cpu_s: float
    device_s: float
    counters: Counter[str]


class _EncodingSender:
    """Messages are encoded, as for Redis, and then dropped."""

    def id_beside(self, member: str) -> str:
        return "worker"

    def now(self) -> float:
        return time.monotonic()

    def send(self, to: str, message: Message) -> None:
        encode(message)

    async def flush(self) -> None:
        """Nothing is held."""


class _MeasuringRole:
    """Plays the editors. Each has its prompt cached, and asks again from the end of each answer."""

    def __init__(self, engine: Engine, runner: SleepingRunner, scripts: NDArray[np.int32], answer_tokens: int) -> None:
        self._engine = engine
        self._runner = runner
        self._loop = StepLoop(engine, runner, _EncodingSender(), aging_s=5)
        self._scripts: list[list[int]] = scripts.tolist()
        self._answer_tokens = answer_tokens
        self._attempts = itertools.count()
        self._cached = 0  # editors whose first prompt has been computed
        self._steps = 0  # since the last of those
        self._readings: list[_Reading] = []
        self._done = asyncio.Event()

    async def measure(self) -> dict[str, float]:
        for editor in range(len(self._scripts)):
            self._ask(editor, _PROMPT_TOKENS, 0)
        async with asyncio.TaskGroup() as tasks:
            stepping = tasks.create_task(self._loop.run(self))
            await self._done.wait()
            stepping.cancel()
        before, after = self._readings
        counts = after.counters - before.counters
        device_s = after.device_s - before.device_s
        return {
            "device_waits_ms": 1000 * max(after.wall_s - before.wall_s - device_s, 0) / _STEPS,
            "host_works_ms": 1000 * (after.cpu_s - before.cpu_s) / _STEPS,
            "device_works_ms": 1000 * device_s / _STEPS,
            "drafted": counts["drafted_tokens"] / _STEPS,
            "generated": counts["generated_tokens"] / _STEPS,
        }

    def admit(self) -> None:
        self._engine.batcher.admit()

    def should_wait(self, batch: dict[Sequence, int]) -> bool:
        return False

    def plan(self, batch: dict[Sequence, int]) -> Step | None:
        step = self._engine.plan(batch)
        if step is None:
            return None
        if self._cached == len(self._scripts):
            self._steps += 1
            if self._steps in (_WARM_UP_STEPS, _WARM_UP_STEPS + _STEPS):
                now = time.perf_counter(), time.process_time()
                self._readings.append(_Reading(*now, self._runner.busy_s, self._engine.counters.copy()))
            if len(self._readings) == 2:
                self._done.set()
        return step

    def after_output(self, sequence: Sequence) -> None:
        if not sequence.transcript.finish:
            return
        self._loop.finish(sequence)
        editor = sequence.request.sampling.seed
        if sequence.tokens != self._scripts[editor][: len(sequence.tokens)]:
            raise RuntimeError("the engine and the sleeping device have fallen out of step")
        if sequence.request.ending.max_tokens:
            self._ask(editor, len(sequence.tokens), self._answer_tokens)
            return
        self._cached += 1
        if self._cached == len(self._scripts):
            for editor in range(len(self._scripts)):  # with answers that end at different times
                self._ask(editor, _PROMPT_TOKENS, self._answer_tokens - editor % _SHORT_ANSWER)

    def _ask(self, editor: int, prompt_tokens: int, max_tokens: int) -> None:
        script, vocabulary = self._scripts[editor], self._engine.vocabulary
        if prompt_tokens + max_tokens > _PROMPT_TOKENS * 7 // 4:
            prompt_tokens = _PROMPT_TOKENS  # drafts may look beyond an answer's end, and the script must cover that
        request = Request(
            attempt=str(next(self._attempts)),
            gateway=str(editor % _GATEWAYS),
            epoch="",
            model="",
            revision="",
            tenant=str(editor % _TENANTS),
            priority=Priority.INTERACTIVE,
            created=0,
            prompt=script[:prompt_tokens],
            tail=vocabulary.pieces[script[prompt_tokens]][:-1] if max_tokens else b"",
            sampling=SamplingParams(
                0.2, top_p=0.95, seed=editor, presence_penalty=0.1, frequency_penalty=0.1, repetition_penalty=1.1
            ),
            ending=StopConditions(max_tokens, _SCRIPT_TOKENS - 1 - prompt_tokens),
        )
        self._loop.add(Sequence(request, vocabulary))


def measure(
    model: str, tokenizer: Tokenizer, workloads: Callable[[str], Workloads], batches: list[int], runs: int
) -> Results:
    spec = parse_model(model)
    config = Checkpoint(spec.source, spec.revision).config
    scripts = make_scripts(tokenizer, workloads("host"), max(batches))
    torch.set_num_threads(1)  # a GPU's copies take no threads of the host

    def run_once(sequences: int, answer_tokens: int) -> dict[str, float]:
        capacity = Capacity(_SCRIPT_TOKENS, 2048, 256, 2 * sequences * blocks_for(_SCRIPT_TOKENS))
        runner = SleepingRunner(config, capacity, scripts)
        engine = Engine(tokenizer.vocabulary, capacity, Features(), StepTimer(STEP_S, TOKEN_S), runner.padded_sizes)
        role = _MeasuringRole(engine, runner, scripts[:sequences], answer_tokens)
        gc.unfreeze()
        gc.collect()  # the run before
        freeze_heap()
        return uvloop.run(role.measure())

    figures = {}
    for sequences in batches:
        for name, answer_tokens in (("long answers", _PROMPT_TOKENS * 3 // 4), ("short answers", _SHORT_ANSWER)):
            measured = [run_once(sequences, answer_tokens) for _ in range(runs)]
            medians = {figure: round(median(each[figure] for each in measured), 2) for figure in measured[0]}
            figures[f"{sequences} sequences, {name}"] = medians
    return Results(workload="The host's time for a step, over a SIMULATED GPU", options={"runs": runs}, figures=figures)


def make_scripts(tokenizer: Tokenizer, workloads: Workloads, count: int) -> NDArray[np.int32]:
    """Real text, so that drafts hold about as often as that text repeats itself."""
    scripts = [text_prompt(tokenizer, workloads.prompt(_SCRIPT_TOKENS + 64), heal=False).tokens for _ in range(count)]
    if min(map(len, scripts)) < _SCRIPT_TOKENS:
        raise StartupError(f"this study needs passages of {_SCRIPT_TOKENS} tokens; give a larger --corpus")
    return np.array([script[:_SCRIPT_TOKENS] for script in scripts], np.int32)
