"""Loads a model with transformers, and checks that replacing its attention has changed nothing else."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from foretype.kernels.backend import Span
from foretype.kernels.sampler import Logits
from foretype.kernels.transformers_backend.adapter import merge_adapter
from foretype.kernels.transformers_backend.backend import PagedModel
from foretype.kv import blocks_for
from foretype.kv.device_memory import DeviceMemory
from foretype.model.checkpoint import Checkpoint
from foretype.model.safetensors_arrays import SafetensorsArrays
from foretype.model.tensor_names import without_prefix
from foretype.model.transformers_support import transformers_config
from foretype.model.unused_tensors import is_harmless, refuse_unused
from foretype.protocol.errors import StartupError

_TRIAL_TOKENS, _TRIAL_CHUNK = 36, 3
_MOST_ERROR = {4: 0.01, 2: 0.15}  # relative to the spread of a row's logits, by the bytes of the dtype


def load_paged_model(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> PagedModel:
    config = checkpoint.config
    model = _load(checkpoint, dtype).to(device)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=min(_TRIAL_TOKENS, config.context)).tolist()
    try:
        with torch.inference_mode():
            output = model(input_ids=torch.tensor([tokens], device=device), use_cache=False)
        expected = output.logits[0, :, : config.vocab_size].float().cpu().numpy()
        paged = PagedModel(model, config)
        errors = np.std(_trial_logits(paged, tokens) - expected, axis=1) / np.std(expected, axis=1)
        # The median, as rounding can change a router's choice for a row or two.
        if not np.median(errors) <= _MOST_ERROR[dtype.itemsize]:
            raise ValueError("its answers then change, so it has state or positions that attention does not show")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # each family's code fails in a way of its own
        raise StartupError(f"{config.family} models cannot run over a paged KV cache: {error}") from None
    return paged


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    config = transformers_config(checkpoint)
    transformers_logging.disable_progress_bar()
    try:
        # A config can name code on the hub as its model, its attention or its experts. Each is overruled here.
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            attn_implementation="eager",
            experts_implementation="eager",
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
        )
    except Exception as error:  # its errors share no base class
        checkpoint.check_unchanged()
        raise StartupError(f"transformers cannot load {checkpoint.model}: {str(error).splitlines()[0]}") from None
    if missing := sorted(report["missing_keys"]):  # which transformers has filled with random numbers
        raise StartupError(f"the weights of {checkpoint.model} lack {missing[0]}, which config.json implies")
    try:
        _check_tensors(checkpoint, report["unexpected_keys"])
        if checkpoint.adapter:
            merge_adapter(model, checkpoint, checkpoint.adapter)
    except (StartupError, OSError):
        checkpoint.check_unchanged()  # a file that is being replaced looks damaged or missing
        raise
    if model.device.type == "cpu":
        for parameter in model.parameters():  # they may be mapped from files that someone later overwrites
            parameter.data = parameter.data.clone()
    checkpoint.check_unchanged()
    return model.eval()


def _check_tensors(checkpoint: Checkpoint, left_out: Iterable[str]) -> None:
    """transformers only warns of a tensor that it leaves out, and does not look at the values of the others."""
    arrays = SafetensorsArrays(checkpoint)
    refuse_unused(checkpoint, arrays, map(without_prefix, left_out))
    for name in arrays:
        # A buffer may be infinite on purpose, as a mask or a limit.
        if name.endswith((".weight", ".bias")) and not is_harmless(checkpoint, name):
            arrays.checked_bytes(name)


def _trial_logits(model: PagedModel, tokens: list[int]) -> Logits:
    """In short chunks that follow another sequence, so that any other state leaks or is lost for every row."""
    blocks = range(1, 1 + blocks_for(len(tokens)))
    backend = model.backend_over(DeviceMemory(1 + len(blocks), model.block_bytes, model.device))
    rows = []
    for start in range(0, len(tokens), _TRIAL_CHUNK):
        chunk = tokens[start : start + _TRIAL_CHUNK]
        rows.append(backend.forward([Span(chunk[::-1], 0, [0], 0), Span(chunk, start, blocks, len(chunk))]))
    return np.concatenate(rows)
