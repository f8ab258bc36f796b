"""Merges an adapter into a model that transformers has loaded."""

from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from foretype.model.adapters.adapter import Adapter
from foretype.model.adapters.changes import tensor_error, with_tied_tables
from foretype.model.adapters.fitting import check_vocabulary, no_place
from foretype.model.adapters.merge import Merger
from foretype.model.checkpoint import Checkpoint
from foretype.model.tensor_names import without_prefix


def merge_adapter(model: Any, checkpoint: Checkpoint, adapter: Adapter) -> None:
    modules = {without_prefix(name): module for name, module in model.named_modules()}
    names = {module: name for name, module in modules.items()}
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    changes = adapter.changes
    if tables[0].weight is tables[1].weight:
        changes = with_tied_tables(changes, *(f"{names[table]}.weight" for table in tables))
    merger = Merger(adapter, checkpoint.config)
    for name, change in changes.items():
        if change.experts or ".experts." in name:  # each family stacks them in a way of its own
            raise tensor_error(
                adapter.source, change.key, "is for experts, which the transformers back end cannot merge"
            )
        owner, _, tensor = name.rpartition(".")
        base = getattr(modules.get(owner), tensor, None)
        if not isinstance(base, torch.Tensor):
            raise no_place(adapter.source, change, checkpoint.model)
        merged = merger.merged(name, change, base.detach().float().numpy(), isinstance(modules[owner], Conv1D))
        values = torch.from_numpy(merged.astype(np.float32)).to(base.dtype)
        # A new parameter, so that one which was tied to it stays as it is.
        setattr(modules[owner], tensor, torch.nn.Parameter(values) if isinstance(base, torch.nn.Parameter) else values)
    if checkpoint.config.vocab_size != checkpoint.base_config.vocab_size:
        for table in tables:
            check_vocabulary(adapter.source, f"{names[table]}.weight", len(table.weight), checkpoint.config)
