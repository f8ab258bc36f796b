"""What the services add to the engine, which this study also calls directly."""

import asyncio
import time
from collections.abc import Callable

from foretype.bench.results import Results
from foretype.bench.runner import progress_bar
from foretype.bench.targets import Target
from foretype.bench.workloads import Ask, Workloads
from foretype.engine.sequence import Sequence
from foretype.engine.step import Step
from foretype.protocol.messages import Request
from foretype.protocol.names import Role
from foretype.protocol.request import Priority, SamplingParams, StopConditions
from foretype.protocol.status import DecodeStatus
from foretype.startup.settings import WorkerSettings
from foretype.text.prompt import text_prompt
from foretype.text.tokenizer import Tokenizer
from foretype.worker.loading import LoadedModel, load_model
from foretype_studies.private_stack import key_of, serving_stack


def measure(model: str, tokenizer: Tokenizer, workloads: Callable[[str], Workloads], requests: int) -> Results:
    """Each prompt goes both ways in turn, so that a machine's drift hits both alike."""
    [asks] = workloads("overhead").unrelated(1, requests + 1, 256, 32).clients
    seconds = {"in_process": 0.0, "through_the_services": 0.0}

    async def alternate(target: Target, loaded: LoadedModel) -> None:
        async with target.connected() as stream:
            with progress_bar() as progress:
                for number, ask in enumerate(progress.track(asks)):
                    for way in sorted(seconds, reverse=number % 2 == 1):
                        await asyncio.sleep(0.05)  # for the other side's threads to go to sleep
                        began = time.perf_counter()
                        if way == "in_process":
                            _generate(loaded, tokenizer, ask)
                        else:
                            [text async for text in stream(ask)]
                        seconds[way] += (time.perf_counter() - began) * (number > 0)

    with serving_stack(model=model, gpu_memory_fraction=0.6) as stack:
        loaded = load_model(WorkerSettings(model=model, adapter="", gpu_memory_fraction=0.3), Role.DECODE)
        asyncio.run(alternate(Target("", f"grpc://127.0.0.1:{stack.settings.grpc_port}", key_of(0)), loaded))
        time.sleep(0.5)
        decoders = stack.snapshot().cluster.statuses(DecodeStatus).values()
        handoffs = sum(status.counters.get("handoffs", 0) for status in decoders)
    figures = {f"{way}_ms": round(1000 * total / requests, 1) for way, total in seconds.items()}
    added = round(seconds["through_the_services"] / seconds["in_process"] - 1, 4)
    options = {"requests": requests}
    return Results(workload="Overhead", options=options, figures=figures | {"added": added, "handoffs": handoffs})


def _generate(loaded: LoadedModel, tokenizer: Tokenizer, ask: Ask) -> None:
    engine, prompt = loaded.engine, text_prompt(tokenizer, ask.prompt, heal=True)
    request = Request(
        **dict.fromkeys(("attempt", "gateway", "epoch", "model", "revision", "tenant"), ""),  # type: ignore[arg-type]
        priority=Priority.INTERACTIVE,
        created=0,
        prompt=prompt.tokens,
        tail=engine.vocabulary.spell(prompt.taken_back),
        draft=prompt.taken_back[:-1],
        sampling=SamplingParams(),
        ending=StopConditions(ask.max_tokens, engine.capacity.context - len(prompt.tokens)),
    )
    engine.batcher.add(sequence := Sequence(request, engine.vocabulary))
    engine.batcher.admit()
    while not sequence.transcript.finish:
        is_decoding = sequence.transcript.count > 0
        began = time.perf_counter()
        step = _run_step(loaded)
        if is_decoding:  # the steps that a decode worker learns from, so that both ways draft alike
            engine.step_timer.observe(step.tokens, time.perf_counter() - began)
    loaded.runner.rest()
    engine.batcher.remove(sequence)


def _run_step(loaded: LoadedModel) -> Step:
    step = loaded.engine.plan(loaded.engine.next_batch())
    assert step
    loaded.runner.submit(step.plan)
    result = loaded.runner.collect()
    assert result
    loaded.engine.commit(result)
    return step
