"""Products with quantized weights and with experts at real models' sizes: their results, and their speed."""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foretype.kernels import fp8
from foretype.kernels.card import card_of
from foretype.kernels.packed import PackedMatrix, pack
from foretype.model.config import Experts
from foretype.model.tensors import Quantized
from gpu_check import machine
from gpu_check.machine import DEVICE, DTYPE
from gpu_check.report import Report
from gpu_check.sizes import FULL, SMALL

_TOLERANCE = 0.02  # of the results' spread
_CPU_SCALES_ROWS = not machine.GPUS and torch.__version__ >= "2.13"  # in FP8 products, so a rehearsal can try them
_FP8_TOLERANCE = 0.06  # rounding a row to e4m3 costs about 0.027
_DENSE_COPIES = 16  # taken in turn, so that the card's cache holds none of them

Product = Callable[[Tensor, PackedMatrix, None], Tensor]


class Format(NamedTuple):
    bits: int
    group: int  # 0 for a whole row
    has_offsets: bool = False
    is_fp8: bool = False


class Mixture(NamedTuple):
    hidden: int
    experts: Experts


FORMATS = {
    "Q4_K": Format(4, 32, has_offsets=True),
    "Q6_K": Format(6, 16),
    "int8": Format(8, 0),
    "FP8": Format(8, 128, is_fp8=True),
    "FP8 by row": Format(8, 0, is_fp8=True),
}
MIXTURES = {
    "Qwen3-Coder-30B-A3B": Mixture(2048, Experts(128, 8, 768, True, frozenset())),
    "Mellum": Mixture(2304, Experts(64, 8, 896, True, frozenset())),
}
_SMALL_MIXTURES = {"a tiny mixture": Mixture(160, Experts(4, 2, 24, True, frozenset()))}


class Limits(NamedTuple):
    bytes_per_second: float
    flops: float  # in 16 bits
    runs: int


def at_real_sizes(report: Report) -> None:
    machine.check_machine(report)
    size = SMALL if report.small else FULL
    bandwidth = 2 * size.copy_bytes / machine.copy_seconds(size.copy_bytes, size.runs)
    limits = Limits(bandwidth, machine.peak_flops(size.matrix_side, size.runs), size.runs)
    token_counts = (1, 40) if report.small else (1, 32, size.step_tokens)
    torch.manual_seed(0)
    for name, kind in FORMATS.items():
        matrix = _random_matrix(2 * size.intermediate, size.hidden, kind)
        copies = [copy.deepcopy(matrix) for _ in range(1 if report.small else _DENSE_COPIES)]
        _check_dense(report, f"{name} matrix", copies, token_counts, limits)
    for model, (hidden, experts) in (_SMALL_MIXTURES if report.small else MIXTURES).items():
        for name in ("floats", "Q4_K", "FP8"):
            shape = experts.count * 2 * experts.width, hidden
            stacked = _random_matrix(*shape, FORMATS[name]) if name in FORMATS else _random_rows(*shape)
            for tokens in token_counts:
                _check_experts(report, f"{name} experts of {model}, {tokens} tokens", stacked, experts, tokens, limits)


def _check_dense(
    report: Report, name: str, copies: list[PackedMatrix], token_counts: tuple[int, ...], limits: Limits
) -> None:
    """By our kernel, and by torch where that can multiply too: also around the size from which steps go to torch."""
    from foretype.kernels.cuda import fp8 as device_fp8
    from foretype.kernels.cuda import products, widening

    matrix, card, in_fp8 = copies[0], card_of(DEVICE), _in_fp8(copies[0])
    ways: dict[str, Product] = {"our kernel": partial(products.tiled_linear, card=card, in_fp8=in_fp8)}
    threshold = products.TORCH_FP8_FROM if in_fp8 else products.widened_from(card)
    if not in_fp8:
        ways["widened for torch"] = widening.linear
    elif device_fp8.torch_multiplies(matrix, DTYPE, card) or (_CPU_SCALES_ROWS and matrix.scales is None):
        ways["torch's FP8"] = device_fp8.linear
    if len(ways) > 1 and not report.small:
        token_counts += (threshold // 2, threshold * 3 // 4, threshold, threshold * 3 // 2, threshold * 2)

    exact, torch_wins = matrix.rows(slice(None)), []
    for tokens in sorted(set(token_counts)):
        x, seconds = _random_rows(tokens, matrix.inputs), []
        for way, multiply in ways.items():
            case = f"{name}, {tokens} tokens, {way}"
            _compare(report, case, multiply(x, matrix, None), x.float() @ exact.T, in_fp8)
            seconds.append(_seconds(partial(_multiply_each, multiply, x, copies), limits.runs) / len(copies))
            _measure(report, case, seconds[-1], matrix.nbytes, 2 * tokens * exact.numel(), limits)
        if seconds[-1] < seconds[0]:
            torch_wins.append(tokens)
    if len(ways) > 1:
        text = f"steps go to torch from {threshold} tokens, and it was quicker at {torch_wins or 'no size'}"
        report.note(f"{name}: threshold", text, threshold=threshold, torch_wins=torch_wins)


def _multiply_each(multiply: Product, x: Tensor, matrices: list[PackedMatrix]) -> None:
    for matrix in matrices:
        multiply(x, matrix, None)


def _check_experts(
    report: Report, name: str, stacked: Tensor | PackedMatrix, experts: Experts, tokens: int, limits: Limits
) -> None:
    """Routing, the product with the experts' gate and up matrices, and the combination."""
    from foretype.kernels.cuda import products
    from foretype.kernels.cuda.experts import combine, route

    outputs, hidden, in_fp8 = 2 * experts.width, stacked.shape[1], _in_fp8(stacked)
    x, tables = _random_rows(tokens, hidden), torch.zeros(tokens, dtype=torch.int32, device=DEVICE)
    card = card_of(DEVICE)
    # Each turn routes to other experts, so that the card's cache does not hold them.
    turns = torch.randn(1 if report.small else 16, tokens, experts.count, device=DEVICE)

    def mix(logits: Tensor) -> Tensor:
        routing = route(logits, tables, experts)
        return combine(products.grouped_linear(x, stacked, routing.groups, card, in_fp8), routing)

    best, chosen = turns.topk(experts.active)
    expected = torch.zeros(tokens, outputs, device=DEVICE)
    for expert in chosen[0].unique().tolist():
        rows, places = torch.where(chosen[0] == expert)
        own = slice(expert * outputs, (expert + 1) * outputs)
        matrix = stacked.rows(own) if isinstance(stacked, PackedMatrix) else stacked[own].float()
        expected[rows] += x[rows].float() @ matrix.T * best[0].softmax(1)[rows, places, None]
    _compare(report, name, mix(turns[0]), expected, in_fp8)

    seconds = _seconds(lambda: [mix(logits) for logits in turns], limits.runs) / len(turns)
    share_read = sum(len(turn.unique()) for turn in chosen) / len(turns) / experts.count
    _measure(report, name, seconds, share_read * stacked.nbytes, 2 * tokens * experts.active * outputs * hidden, limits)


def _random_rows(count: int, width: int) -> Tensor:
    return torch.randn(count, width, dtype=DTYPE, device=DEVICE)


def _random_matrix(outputs: int, inputs: int, kind: Format) -> PackedMatrix:
    random, group = np.random.default_rng(0), kind.group or inputs
    codes = random.integers(1 << kind.bits, size=(outputs, inputs), dtype=np.uint8)
    scales = random.random((outputs, -(-inputs // group)), dtype=np.float32) / np.float32(100)
    offsets = scales * np.float32(0 if kind.is_fp8 else -(1 << (kind.bits - 1)))
    if kind.is_fp8:
        codes &= 0xBF  # leaves out the largest exponents, and NaN with them
    if kind.has_offsets:
        offsets += random.random(offsets.shape, dtype=np.float32) / np.float32(100)
    return pack(Quantized(codes, scales, offsets, group, kind.bits, kind.is_fp8), DEVICE, DTYPE)


def _in_fp8(matrix: Tensor | PackedMatrix) -> bool:
    """The interpreter has FP8 too."""
    return isinstance(matrix, PackedMatrix) and matrix.is_fp8 and (fp8.has_fp8(DEVICE) or not machine.GPUS)


def _compare(report: Report, name: str, got: Tensor, expected: Tensor, in_fp8: bool) -> None:
    error = float(((got - expected).norm(dim=1) / expected.norm(dim=1)).max())
    report.check(f"{name}: result", error < (_FP8_TOLERANCE if in_fp8 else _TOLERANCE), f"off by {error:.2%}")


def _seconds(launch: Callable[[], object], runs: int) -> float:
    """From a graph, as in a step. Launching these kernels one by one takes longer than running them."""
    if not machine.GPUS:
        return machine.median_seconds(launch, runs)
    graph = torch.cuda.CUDAGraph()
    launch()
    with torch.cuda.graph(graph):
        launch()
    return machine.median_seconds(graph.replay, runs)


def _measure(report: Report, name: str, seconds: float, bytes_read: float, operations: int, limits: Limits) -> None:
    least, bound = max((bytes_read / limits.bytes_per_second, "reading"), (operations / limits.flops, "multiplying"))
    report.measure(name, f"{1e6 * seconds:.1f} us, against {1e6 * least:.1f} us of {bound}", least / seconds)
