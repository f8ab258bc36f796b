"""The engine, called in this process."""

import itertools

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
from foretype.model.checkpoint import Checkpoint
from foretype.model.shards import Shard
from foretype.protocol.messages import Priority, Request, SamplingParams, StopConditions
from foretype.startup.settings import WorkerSettings
from foretype.text.vocabulary import Vocabulary

_attempts = itertools.count()


def make_backend(kind, model, capacity, threads=2, int8=False, dtype=torch.float32, device="cpu", graphs=True):
    checkpoint = Checkpoint(str(model))
    if kind == "cpu":
        board = CoreBoard()
        board.claim(1)
        return CpuBackend(checkpoint, capacity, WorkerSettings().cache_dir, board, threads, int8)
    loaded = load_torch_model(checkpoint, capacity.context, torch.device(device), dtype, int8, Shard())
    memory = DeviceMemory(capacity.blocks, loaded.block_bytes, loaded.device)
    memory.tensor.fill_(0xFF)  # NaN in every type, so that reading what was never written shows
    if kind == "reference":
        return ReferenceBackend(loaded, memory)
    from foretype.kernels.cuda.backend import CudaBackend

    return CudaBackend(loaded, memory, capacity, graphs)


def make_engine(model, blocks=64, step_tokens=48, max_running=16, kind="cpu", device="cpu", **features):
    capacity = Capacity(512, step_tokens, max_running, blocks)
    backend = make_backend(kind, model, capacity, threads=1, device=device)
    return Engine(backend, Vocabulary(Checkpoint(str(model))), capacity, Features(**features))


def make_request(prompt, max_tokens=12, **fields):
    defaults = {
        "attempt": f"a{next(_attempts)}",
        "gateway": "gateway",
        "epoch": "epoch",
        "model": "model",
        "revision": "revision",
        "tenant": "tenant",
        "priority": Priority.INTERACTIVE,
        "created": 0.0,
        "sampling": SamplingParams(),
        "stopping": StopConditions(max_tokens, room=512 - len(prompt)),
    }
    return Request(prompt=list(prompt), **defaults | fields)


def add(engine, request):
    sequence = Sequence(request, engine.vocabulary)
    engine.batcher.add(sequence)
    return sequence


def step(engine):
    engine.batcher.admit()
    planned = engine.plan()
    for sequence, output in engine.commit(planned, engine.run(planned)):
        if output.done:
            engine.batcher.remove(sequence)
    return planned


def generate(engine, *requests):
    sequences = [add(engine, request) for request in requests]
    while engine.batcher.sequences:
        step(engine)
    assert engine.pool.in_use == 0
    return [sequence.tokens[len(sequence.request.prompt) :] for sequence in sequences]


def outputs_of(engine, request):
    sequence, outputs = add(engine, request), []
    while not (outputs and outputs[-1].done):
        engine.batcher.admit()
        planned = engine.plan()
        outputs += [output for _, output in engine.commit(planned, engine.run(planned))]
    engine.batcher.remove(sequence)
    return outputs


def answer_of(engine, request):
    """Its tokens, and whether their spelling of the tail was forced."""
    outputs = outputs_of(engine, request)
    return [token for output in outputs for token in output.tokens], outputs[0].forced
