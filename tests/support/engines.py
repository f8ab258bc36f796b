"""The engine, called in this process."""

import itertools

from foretype.engine.engine import Engine
from foretype.engine.sequence import Sequence
from foretype.kernels.backend import Capacity
from foretype.kernels.cpu.backend import CpuBackend
from foretype.kernels.cpu.cores import CoreBoard
from foretype.kernels.reference import ReferenceBackend
from foretype.messages import Ending, Priority, Request, Sampling
from foretype.model.checkpoint import Checkpoint
from foretype.settings import WorkerSettings
from foretype.text.vocabulary import Vocabulary

_attempts = itertools.count()


def make_backend(kind, model, capacity, threads=2):
    if kind == "reference":
        return ReferenceBackend(Checkpoint(str(model)), capacity)
    board = CoreBoard()
    board.claim(1)
    return CpuBackend(Checkpoint(str(model)), capacity, WorkerSettings().cache_dir, board, threads)


def make_engine(model, blocks=64, step_tokens=48, max_running=16, speculate=True, kind="cpu"):
    capacity = Capacity(512, step_tokens, blocks)
    backend = make_backend(kind, model, capacity, threads=1)
    return Engine(backend, Vocabulary(Checkpoint(str(model))), capacity, max_running, speculate)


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
        "sampling": Sampling(),
        "ending": Ending(max_tokens, room=512 - len(prompt)),
    }
    return Request(prompt=list(prompt), **defaults | fields)


def add(engine, request):
    sequence = Sequence(request, engine.vocabulary)
    engine.batcher.add(sequence)
    return sequence


def step(engine):
    engine.batcher.admit()
    planned = engine.plan()
    for sequence, output in engine.commit(planned, engine.backend.forward(planned.spans)):
        if output.done:
            engine.batcher.remove(sequence)
    return planned


def generate(engine, *requests):
    sequences = [add(engine, request) for request in requests]
    while engine.batcher.sequences:
        step(engine)
    assert engine.pool.in_use == 0
    return [sequence.tokens[len(sequence.request.prompt) :] for sequence in sequences]
