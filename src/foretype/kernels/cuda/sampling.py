"""engine/sampler.py for all of a step's rows at once, on the device. Only the result is read back, in one copy."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from foretype.kernels.sampler import HOPELESS, Sample, SampleRequest, filtered_logprob, noise_streams, penalized
from foretype.kv.device_memory import upload
from foretype.protocol.messages import Logprob

ROWS_AT_ONCE = 64  # bounds the float32 and sorted copies of the logits
_CHUNK = 1024


def sample(logits: Tensor, draws: Sequence[SampleRequest]) -> list[Sample]:
    most = max((draw.alternatives for draw in draws if draw.alternatives is not None), default=None)
    results = []
    for first in range(0, len(draws), ROWS_AT_ONCE):
        rows = logits[first : first + ROWS_AT_ONCE].float()
        tokens = _choose(rows, draws[first : first + ROWS_AT_ONCE])[:, None]
        columns = [tokens.float()]  # token ids are exact in float32
        if most is not None:
            logs = rows.log_softmax(1)
            best = logs.topk(most)
            columns += [logs.gather(1, tokens), best.indices.float(), best.values]
        results.append(torch.cat(columns, 1))
    drawn = []
    for row, (draw, (token, *rest)) in enumerate(zip(draws, torch.cat(results).tolist(), strict=True)):
        logprob = None
        if most is not None and draw.alternatives is not None:
            alternatives = zip(map(int, rest[1 : 1 + draw.alternatives]), rest[1 + most :], strict=False)
            logprob = Logprob(rest[0], list(alternatives))
            if draw.sampling.reports_filtered:  # seldom asked for, and so left to the host
                logprob.filtered = filtered_logprob(logits[row].float().cpu().numpy(), int(token), draw)
        drawn.append(Sample(int(token), logprob))
    return drawn


def _choose(logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
    logits, forbidden = _adjust(logits, draws), _forbidden(logits, draws)
    best = (logits if forbidden is None else logits.masked_fill(forbidden, -math.inf)).argmax(1)
    if not any(draw.sampling.temperature for draw in draws):
        return best
    temperatures = upload([draw.sampling.temperature or 1 for draw in draws], torch.float32, logits.device)
    scores = (logits - logits.amax(1, keepdim=True)) / temperatures[:, None]
    floors = _floors(scores, draws)
    streams = noise_streams([draw.sampling.seed for draw in draws], [len(draw.tokens) for draw in draws])
    size = scores.shape[1]
    _perturb[len(draws), triton.cdiv(size, _CHUNK)](
        scores, floors, upload(streams.view(np.int64), torch.int64, logits.device), SIZE=size, CHUNK=_CHUNK
    )
    winners = (scores if forbidden is None else scores.masked_fill_(forbidden, -math.inf)).max(1)
    return torch.where(winners.values > -math.inf, winners.indices, best)


def _adjust(logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
    divisors: dict[int, float] = {}  # by place in the flattened logits
    offsets: dict[int, float] = {}
    for row, (sampling, tokens, prompt_length, _, _) in enumerate(draws):
        base = row * logits.shape[1]
        repeated, counted = penalized(sampling, tokens, prompt_length) if sampling.penalizes else ((), ())
        if sampling.repetition_penalty != 1:
            divisors |= dict.fromkeys((base + token for token in repeated), sampling.repetition_penalty)
        for token, count in Counter(counted).items():
            offsets[base + token] = -sampling.presence_penalty - sampling.frequency_penalty * count
        for token, bias in sampling.logit_bias:
            offsets[base + token] = offsets.get(base + token, 0) + bias
    if not (divisors or offsets):
        return logits

    def on_device(changes: dict[int, float]) -> tuple[Tensor, Tensor]:
        device = logits.device
        return upload(list(changes), torch.int64, device), upload(list(changes.values()), torch.float32, device)

    flat = logits.flatten().clone()
    places, values = on_device(divisors)
    flat[places] = torch.where(flat[places] > 0, flat[places] / values, flat[places] * values)
    return flat.index_add_(0, *on_device(offsets)).view_as(logits)


def _forbidden(logits: Tensor, draws: Sequence[SampleRequest]) -> Tensor | None:
    places = [row * logits.shape[1] + draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None]
    if not places:
        return None
    heals = upload([draw.allowed is not None for draw in draws], torch.bool, logits.device)
    mask = heals[:, None].repeat(1, logits.shape[1])
    mask.view(-1).index_fill_(0, upload(np.concatenate(places), torch.int64, logits.device), False)
    return mask


def _floors(scores: Tensor, draws: Sequence[SampleRequest]) -> Tensor:
    """For each row, the lowest score that may be drawn. A greedy row's is out of reach, which leaves it its best."""
    options, size = [draw.sampling for draw in draws], scores.shape[1]
    lowest = [
        math.inf if not each.temperature else max(HOPELESS, math.log(each.min_p) if each.min_p else HOPELESS)
        for each in options
    ]
    floors = upload(lowest, torch.float32, scores.device)
    counts = [min(each.top_k or size, size) if each.top_k or each.top_p < 1 else 0 for each in options]
    if not any(counts):
        return floors
    top_k = upload(counts, torch.int64, scores.device)[:, None]
    top_p = upload([each.top_p for each in options], torch.float64, scores.device)[:, None]
    ranked = scores.topk(max(counts)).values
    kept = (ranked >= HOPELESS) & (torch.arange(ranked.shape[1], device=scores.device) < top_k)
    mass = (ranked.exp() * kept).cumsum(1, dtype=torch.float64)
    filtered = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(1, keepdim=True))
    return torch.where(top_k > 0, filtered, HOPELESS)[:, 0].maximum(floors)


@triton.jit
def _perturb(scores: tl.tensor, floors: tl.tensor, streams: tl.tensor, SIZE: tl.constexpr, CHUNK: tl.constexpr) -> None:
    """Adds the host sampler's Gumbel noise, to float32's precision, and drops what is below the floor."""
    row, tokens = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    bits = tl.load(streams + row).to(tl.uint64, bitcast=True) + tokens.to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = (((bits ^ (bits >> 31)) >> 41).to(tl.float32) + 0.5) / 8388608.0
    score = tl.load(scores + row * SIZE + tokens, mask=tokens < SIZE, other=0.0)
    noisy = tl.where(score >= tl.load(floors + row), score - tl.log(-tl.log(uniform)), float("-inf"))
    tl.store(scores + row * SIZE + tokens, noisy, mask=tokens < SIZE)
