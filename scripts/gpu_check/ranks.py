"""Two tensor-parallel ranks of the CUDA runner, whose graphs capture and replay NCCL's sums. One card is enough."""

import logging
import multiprocessing
import os
import random
import threading
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from foretype.kv import blocks_for
from foretype.protocol.names import Role
from foretype.protocol.request import SamplingParams
from foretype.runner.base import Runner
from foretype.runner.loading import load_part
from foretype.runner.plan import BlockUpdate, SlotSetup, SlotSpan, StepPlan
from foretype.runner.team import Team
from foretype.startup.settings import WorkerSettings
from foretype.worker.loading import plan_job
from gpu_check.cluster import Placement
from gpu_check.machine import check_machine
from gpu_check.pipeline import check_answer, nccl_placements, tiny_model
from gpu_check.report import Report

_RANKS = 2


class Question(NamedTuple):
    model: Path
    prompt: list[int]  # it fits into one step
    new_tokens: int


class Answer(NamedTuple):
    runner_name: str
    tokens: list[int]


def in_graphs(report: Report) -> None:
    check_machine(report)
    prompt_tokens, new_tokens = (6, 3) if report.small else (40, 24)
    prompt = random.Random(0).choices(range(3, 690), k=prompt_tokens)
    question = Question(tiny_model(report.scratch), prompt, new_tokens)

    context = multiprocessing.get_context("spawn")
    processes, answers = [], []
    try:
        for rank, (placement, peer) in enumerate(zip(nccl_placements(report), context.Pipe(), strict=True)):
            answer, its_end = context.Pipe(duplex=False)
            processes.append(context.Process(target=_run_rank, args=(rank, placement, question, peer, its_end)))
            processes[-1].start()
            answers.append(answer)
        for answer in answers:
            if answer not in wait([answer, *(process.sentinel for process in processes)]):
                raise RuntimeError("a rank ended; its reason is above")
        first, second = (answer.recv() for answer in answers)
    finally:
        for process in processes:
            process.kill()

    # The self-check falls back to kernels without graphs if a capture or a replay fails.
    names = {first.runner_name, second.runner_name}
    report.check("graphs", names == {"cuda"}, f"the ranks run on {' and '.join(sorted(names))}")
    check_answer(report, question.model, prompt, first.tokens, new_tokens)


def _run_rank(rank: int, placement: Placement, question: Question, peer: Connection, answer: Connection) -> None:
    logging.basicConfig(level=logging.INFO)
    os.environ.update(placement.variables)
    team = Team(rank, _RANKS, post=peer.send)

    def listen() -> None:
        while True:
            team.deliver(peer.recv())

    threading.Thread(target=listen, daemon=True).start()
    # The team splits the model. --tensor-parallel would also give each rank a card of its own.
    settings = WorkerSettings(
        model=str(question.model),
        backend="cuda",
        dtype="float32",
        device=placement.device,
        step_tokens=len(question.prompt),
        max_running=2,
        kv_cache_tokens=128,
        kv_host_mb=0,
    )
    runner = load_part(*plan_job(settings, Role.DECODE), team).runner
    answer.send(Answer(runner.name, _generate(runner, question)))
    threading.Event().wait()  # until it is killed, as closing a group can hang while graphs hold its work


def _generate(runner: Runner, question: Question) -> list[int]:
    blocks = list(range(blocks_for(len(question.prompt) + question.new_tokens)))
    plan = StepPlan(
        spans=[SlotSpan(0, 0, question.prompt, wanted=1)],
        setups=[SlotSetup(0, SamplingParams(), len(question.prompt), None)],
        block_updates=[BlockUpdate(0, 0, blocks)],
    )
    runner.submit(plan)
    tokens: list[int] = []
    for left in reversed(range(question.new_tokens)):
        if left:  # ahead, as a worker does it: the step goes on from the token that is still on the device
            runner.submit(StepPlan(spans=[SlotSpan(0, None, [], wanted=1)]))
        result = runner.collect()
        assert result
        tokens += result.tokens
    return tokens
