"""Tries the CUDA back end against the reference, with the real weights, before it serves anything."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from foretype.kernels import sampler
from foretype.kernels.backend import Backend, Capacity, Span
from foretype.kernels.cuda.inputs import SMALL_STEP
from foretype.kernels.reference import ReferenceBackend
from foretype.kernels.sampler import Logits, SampleRequest
from foretype.kernels.torch_model import TorchModel
from foretype.kv import blocks_for
from foretype.kv.device_memory import DeviceMemory
from foretype.protocol.errors import StartupError
from foretype.protocol.messages import SamplingParams

log = logging.getLogger(__name__)

_ERROR_FACTOR = 4  # times the error that plain torch makes in the same precision
_ERROR_FLOOR = 1e-3


class Mismatch(Exception):
    pass


def checked_backend(
    model: TorchModel, memory: DeviceMemory, capacity: Capacity, graphs: bool, on_any_rank: Callable[[bool], bool]
) -> Backend:
    """The first that passes, of: kernels with graphs, kernels alone, and the reference on the same device."""
    steps = _trial_steps(capacity, model.config.vocab_size)
    exact_model = replace(model, dtype=torch.float32)
    exact_memory = DeviceMemory(max(steps[0][0].blocks) + 1, exact_model.block_bytes, model.device)
    exact = _logits(ReferenceBackend(exact_model, exact_memory), steps)
    reference = ReferenceBackend(model, memory)
    allowed = _ERROR_FACTOR * _error(_logits(reference, steps), exact) + _ERROR_FLOOR
    if on_any_rank(not np.isfinite(allowed)):
        raise StartupError(f"this model overflows in {model.dtype}; choose another --dtype")

    for with_graphs in (True, False) if graphs else (False,):
        problem = ""
        try:
            from foretype.kernels.cuda.backend import CudaBackend
            from foretype.kernels.cuda.fused import copy_rows

            backend = CudaBackend(model, memory, capacity, with_graphs)
            memory.tensor[: exact_memory.blocks] = 0xFF  # NaN, so that a missing write to the cache shows
            if not (error := _error(_logits(backend, steps), exact)) <= allowed:
                raise Mismatch(f"the logits are off by {error:.2%}, and rounding explains {allowed:.2%}")
            _check_sampling(backend, exact[:4], model.device)
            memory.copy_rows = copy_rows
        except Exception as error:  # a compiler, a driver or a library may each fail in its own way
            problem = f"{type(error).__name__}: {error}"
        if not on_any_rank(bool(problem)):
            return backend
        what, instead = (
            ("graphs", "kernels without graphs") if with_graphs else ("kernels", "plain torch, which is slow")
        )
        log.critical(
            "SELF-CHECK FAILED for the CUDA %s (%s); falling back to %s", what, problem or "another rank", instead
        )
    return reference


def _trial_steps(capacity: Capacity, vocabulary: int) -> list[list[Span]]:
    """A chunk, then a decode token and a draft that end in a partial page, each in a step of another size."""
    room = min(capacity.context, SMALL_STEP + 50)
    tokens = np.random.default_rng(0).integers(vocabulary, size=room).tolist()
    blocks, steps, start = list(reversed(range(blocks_for(room)))), [], 0
    for count in (max(room - 4, 1), 1, 3):
        if count := min(count, capacity.step_tokens, room - start):
            steps.append([Span(tokens[start : start + count], start, blocks, min(count, 3))])
            start += count
    return steps


def _logits(backend: Backend, steps: list[list[Span]]) -> Logits:
    return np.concatenate([torch.as_tensor(backend.forward(spans)).float().cpu().numpy().copy() for spans in steps])


def _error(logits: Logits, exact: Logits) -> float:
    """Relative to the spread of a row, as a shift of all its logits changes nothing."""
    return float((np.std(logits - exact, axis=1) / np.std(exact, axis=1)).max())


def _check_sampling(backend: Backend, logits: Logits, device: torch.device) -> None:
    mask = np.arange(0, logits.shape[1], 7)
    options = [
        SamplingParams(),
        SamplingParams(1.0, top_k=20, seed=1),
        SamplingParams(0.5, top_p=0.9, seed=2),
        SamplingParams(1.0, seed=3),
    ]
    draws = [
        SampleRequest(each, [0], 1, mask if row % 3 == 0 else None, None)
        for row, each in enumerate(options[: len(logits)])
    ]
    if backend.sample(torch.from_numpy(logits).to(device), draws) != sampler.sample(logits, draws):
        raise Mismatch("the device draws other tokens than the host")
