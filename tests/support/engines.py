"""The engine, called in this process."""

import asyncio
from types import SimpleNamespace

import torch

from foretype.engine.batcher import Features
from foretype.engine.engine import Engine
from foretype.engine.sequence import Sequence
from foretype.kernels.backend import Capacity
from foretype.kernels.cpu.backend import CpuBackend
from foretype.kernels.cpu.cores import CoreBoard
from foretype.kernels.reference import ReferenceBackend
from foretype.kernels.torch_model import load_torch_model
from foretype.kv.device_memory import DeviceMemory
from foretype.model.arithmetic import Arithmetic
from foretype.model.checkpoint import Checkpoint
from foretype.model.shards import Shard, stage_config
from foretype.protocol.step_timer import StepTimer
from foretype.runner.host import HostRunner
from foretype.runner.host_tier import add_host_tier
from foretype.runner.timing import measure_step_timer
from foretype.startup.settings import WorkerSettings
from foretype.text.prompt import text_prompt, usual_stem
from foretype.text.vocabulary import Vocabulary
from support.messages import make_request
from support.runners import CudaLogits, OverlappingRunner


def make_backend(
    kind,
    model,
    capacity,
    threads=2,
    quantize="none",
    dtype=torch.float32,
    device="cpu",
    graphs=True,
    precision="fast",
    stage=0,
    stages=1,
    fp8_kv=False,
):
    checkpoint = Checkpoint(str(model))
    if kind == "cpu":
        board = CoreBoard()
        board.claim(1)
        return CpuBackend(
            checkpoint,
            capacity,
            WorkerSettings().cache_dir,
            board,
            threads,
            Arithmetic(precision, quantize),
            stage_config(checkpoint.config, stage, stages),
        )
    loaded = load_torch_model(
        checkpoint,
        capacity.context,
        torch.device(device),
        dtype,
        quantize == "int8",
        Shard(stage=stage, stages=stages),
        fp8_kv,
    )
    memory = DeviceMemory(capacity.blocks, loaded.block_bytes, loaded.device)
    memory.tensor.fill_(0xFF)  # NaN in every type, so that reading what was never written shows
    if kind == "reference":
        return ReferenceBackend(loaded, memory)
    from foretype.runner.cuda.runner import CudaRunner

    return CudaLogits(CudaRunner(loaded, memory, capacity, graphs, kept_logits=capacity.step_tokens))


def make_engine(
    model,
    blocks=64,
    step_tokens=48,
    max_running=16,
    kind="cpu",
    device="cpu",
    overlap=False,
    context=512,
    precision="fast",
    host_blocks=0,
    fp8_kv=False,
    sampled_limit=Capacity.sampled_limit,
    **features,
):
    """With its `runner`. `overlap` makes the CPU kernels take steps as a GPU does."""
    capacity = Capacity(context, step_tokens, max_running, blocks, sampled_limit=sampled_limit)
    backend = make_backend(kind, model, capacity, threads=1, device=device, precision=precision, fp8_kv=fp8_kv)
    if kind == "cuda":
        runner, timer = backend.runner, StepTimer(1.0, 1e-3)
    else:
        runner = (OverlappingRunner if overlap else HostRunner)(backend, capacity)
        timer = measure_step_timer(runner)
    if host_blocks:
        add_host_tier(runner, host_blocks)
    vocabulary = Vocabulary(Checkpoint(str(model)))
    engine = Engine(vocabulary, runner.capacity, Features(**features), timer, runner.padded_sizes)
    engine.runner = runner
    return engine


def text_request(tokenizer, text, ending, **fields):
    """With its last word healed."""
    prompt = text_prompt(tokenizer, text, heal=True)
    tail = tokenizer.vocabulary.spell(prompt.taken_back)
    return make_request(prompt.tokens, tail=tail, stem=usual_stem(tokenizer, prompt), ending=ending, **fields)


def add(engine, request):
    sequence = Sequence(request, engine.vocabulary)
    engine.batcher.add(sequence)
    return sequence


def step(engine, outputs=None):
    """One turn of a worker's loop. Returns the step that it planned."""
    engine.batcher.admit()
    planned = engine.plan(engine.next_batch())
    if planned:
        engine.runner.submit(planned.plan)
    if not planned or len(engine.in_flight) == engine.runner.max_in_flight:
        for sequence, output in engine.commit(engine.runner.collect()):
            if outputs is not None:
                outputs.append(output)
            if output.done:
                engine.batcher.remove(sequence)
    return planned


async def run_loop_until_idle(loop, before_admitting=lambda: None):
    """A worker's loop, in a role that keeps every sequence to its end."""
    role = SimpleNamespace(
        admit=lambda: (before_admitting(), loop.batcher.admit()),
        should_wait=lambda batch: False,
        plan=loop.engine.plan,
        after_output=lambda sequence: sequence.transcript.finish and loop.finish(sequence),
    )
    idle = asyncio.Event()
    loop.runner.rest = idle.set
    async with asyncio.TaskGroup() as tasks:
        stepping = tasks.create_task(loop.run(role))
        await idle.wait()
        stepping.cancel()


def run_to_end(engine, *requests, outputs=None):
    sequences = [add(engine, request) for request in requests]
    while engine.batcher.sequences or engine.in_flight:
        step(engine, outputs)
    assert engine.pool.in_use == 0
    return sequences


def generate(engine, *requests):
    return [sequence.tokens[len(sequence.request.prompt) :] for sequence in run_to_end(engine, *requests)]


def outputs_of(engine, request):
    add(engine, request)
    outputs = []
    while engine.batcher.sequences or engine.in_flight:
        step(engine, outputs)
    return outputs


def answer_of(engine, request):
    """Its tokens, and whether their spelling of the tail was forced."""
    outputs = outputs_of(engine, request)
    return [token for output in outputs for token in output.tokens], outputs[0].forced
