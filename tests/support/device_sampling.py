"""Runs the CUDA back end's sampler on the host sampler's requests."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from foretype.kernels.sampler import Sample


def sample_on_device(logits, requests):
    """The samples and the rankings. Each row has a list of requests, which is empty for padding.

    A row's slot has the options of its warmest request. Its requests are rules, unless one alone allows every token.
    """
    from foretype.kernels.cuda import sampling, slot_options

    def on_device(values):
        return torch.tensor(np.array(values), dtype=torch.int32, device=logits.device)

    device = sampling.Sampler(len(requests), max(map(len, requests)), logits.shape[1], logits.device)
    slots = np.zeros((len(requests), slot_options.OPTION_WORDS + 200), np.int32)
    rules, first_rules, positions = [], [-1] * len(requests), [0] * len(requests)
    for row, of_row in enumerate(requests):
        if not of_row:
            continue
        own = max(of_row, key=lambda request: request.sampling.temperature)
        options = slot_options.pack_options(own.sampling, own.prompt_length, own.alternatives, bool(own.prefixes))
        slots[row, : len(options)] = options
        slots[row, slot_options.OPTION_WORDS :][: len(own.tokens)] = own.tokens
        positions[row] = len(own.tokens) - 1
        if own.prefixes:
            device.set_prefixes(own.prefixes)
        if len(of_row) > 1 or own.allowed is not None:
            first_rules[row] = len(rules)
            for each in of_row:
                allowed = None if each.allowed is None else on_device(each.allowed)
                rules.append((allowed, each.alternatives, each.sampling != own.sampling, each.ranks_allowed))
    if rules:
        device.set_rules(rules)
    first_samples = np.cumsum([0, *map(len, requests)])
    rows = sampling.Rows(*map(on_device, (range(len(requests)), positions, first_samples, first_rules)))
    device.sample(logits, rows, on_device(slots))

    def read(request, token, report):
        if request.alternatives is None:
            return Sample(token, None)
        wanted = request.alternatives, request.sampling.reports_filtered, bool(request.prefixes)
        return Sample(token, sampling.read_logprob(report, *wanted))

    flat = [request for of_row in requests for request in of_row]
    return list(map(read, flat, device.tokens.tolist(), device.logprobs.cpu().numpy())), device.rankings.cpu().numpy()


@contextmanager
def counted_loads(tensor):
    """Gives a list, to which each load in Triton's interpreter adds how many of the tensor's elements it read."""
    from triton.runtime.interpreter import interpreter_builder

    counts, load, start = [], interpreter_builder.create_masked_load, tensor.data_ptr()

    def counting(pointers, mask, *rest):
        is_inside = (pointers.data >= start) & (pointers.data < start + tensor.nbytes)
        counts.append(int((is_inside & mask.data.astype(bool)).sum()))
        return load(pointers, mask, *rest)

    with patch.object(interpreter_builder, "create_masked_load", counting):
        yield counts
