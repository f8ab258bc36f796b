"""Finds what no trained weights hold: numbers that are not finite, and the zeros that an unfinished download leaves.

Sound checkpoints have zeros too. Whole rows are zero where a vocabulary or a layer was padded or pruned, and a layer
that was added to be trained later writes nothing to the residual. A gap in a file keeps to no such boundaries.
"""

import re

import numpy as np
from numpy.typing import NDArray

from foretype.model.tensors import Tensor

# Each type's size, and the least bits that mean infinity or NaN when the sign is left out.
_NOT_FINITE = {
    "F64": (8, 0x7FF << 52),
    "F32": (4, 0x7F80_0000),
    "F16": (2, 0x7C00),
    "BF16": (2, 0x7F80),
    "F8_E4M3": (1, 0x7F),
    "F8_E8M0": (1, 0xFF),
}
_WORD = 8  # bytes; zeros are looked for a word at a time
_SHORTEST_RUN = 64  # bytes; fewer zeros than this come about by chance
_SHORTEST_GAP = 4096  # bytes; a disk's block
_LARGEST_ZERO_SHARE = 0.25  # of a matrix or a norm, in one run

_VALUES = r"\.(weight|qweight|weight_packed|scales|weight_scale|weight_scale_inv)$"
_TABLE = re.compile(rf"\b(embed_tokens|embed_in|embed_out|wte|wpe|lm_head){_VALUES}")
_READS_RESIDUAL = re.compile(
    rf"\b((q|k|v|qkv|gate|up|gate_up)_proj|in_proj_(qkvz?|z)|query_key_value|c_attn|c_fc|dense_h_to_4h){_VALUES}"
)
_WRITES_RESIDUAL = re.compile(rf"\b((o|out|down|c)_proj|dense|dense_4h_to_h){_VALUES}")
_NORM = re.compile(r"(norm|\bln_\w)\.weight$")


def find_damage(name: str, data: Tensor, kind: str, rows: int, norms_may_be_zero: bool) -> str | None:
    """Says what is wrong with a tensor, if anything. `data` is its bytes, and `name` is as in StoredTensors."""
    if not len(data):
        return None
    if kind in _NOT_FINITE and not _is_finite(data, *_NOT_FINITE[kind]):
        return "has a value that is not a finite number"
    runs = _zero_runs(data)
    longest = int(np.diff(runs).max(initial=0))
    is_all_zero = (longest >= len(data) - _WORD or len(data) < _SHORTEST_RUN) and not data.any()
    is_much_zero = longest >= _LARGEST_ZERO_SHARE * len(data)
    if ".experts." in name:  # one that the router never chose may have decayed to nothing
        is_gap = False
    elif _TABLE.search(name):
        is_gap = is_all_zero
    elif _WRITES_RESIDUAL.search(name):
        is_gap = is_much_zero and not is_all_zero
    elif _READS_RESIDUAL.search(name) or (_NORM.search(name) and not norms_may_be_zero):
        is_gap = is_much_zero or is_all_zero
    else:
        is_gap = False
    if is_gap or _cuts_through_rows(runs, len(data) // rows):
        return "is all zeros" if is_all_zero else f"has {longest:,} bytes of zeros in a row"
    return None


def _is_finite(data: Tensor, size: int, least: int) -> bool:
    """By the largest positive and negative bits, which is many times quicker than isfinite for 16-bit floats."""
    sign = 1 << (8 * size - 1)
    return int(data.view(f"i{size}").max()) < least and int(data.view(f"u{size}").max()) < least | sign


def _zero_runs(data: Tensor) -> NDArray[np.int64]:
    """[runs, 2]: the first byte and the end of each."""
    words = data[: len(data) // _WORD * _WORD].view(np.uint64)
    if np.count_nonzero(words) == len(words):
        return np.empty((0, 2), np.int64)
    runs = _WORD * np.flatnonzero(np.diff(words == 0, prepend=False, append=False)).reshape(-1, 2)
    long_enough: NDArray[np.int64] = runs[runs[:, 1] - runs[:, 0] >= _SHORTEST_RUN]
    return long_enough


def _cuts_through_rows(runs: NDArray[np.int64], row_bytes: int) -> bool:
    """Where most runs that end within a row are short, the matrix is sparse or has padded columns, and is sound."""
    # Whole rows of zeros may seem up to 7 bytes shorter at each end, or a word longer if a neighbour has zeros there.
    is_within_a_row = (runs + np.array([_WORD, _WORD - 1])) % row_bytes >= 2 * _WORD
    lengths = np.diff(runs[is_within_a_row.any(axis=1)])
    return bool(len(lengths) and np.mean(lengths >= max(_SHORTEST_GAP, row_bytes)) >= 0.5)
