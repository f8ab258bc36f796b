"""What the kernels read of a step."""

from typing import NamedTuple

from torch import Tensor

from foretype.kernels.cuda.attention_tiles import Tile


class Runs(NamedTuple):
    """A run is adjacent rows of one sequence that attend together, and so read its context once."""

    tile: Tile
    firsts: Tensor  # each one's first row
    counts: Tensor  # of its rows, at most the tile's tokens


class StateView(NamedTuple):
    """What the step does to a hybrid model's states. A slot's working state has the blocks just before its table."""

    firsts: Tensor  # each span's first row
    counts: Tensor  # of its rows; 0 for padding
    settled: Tensor  # these two are as in StateStep
    settles: Tensor
    saves: Tensor  # for each row, where the state that is saved after it begins in `saved_blocks`, or -1
    saved_blocks: Tensor


class StepView(NamedTuple):
    """Integers on the device. A padding row has table -1 and a padding run is empty; kernels skip both."""

    tokens: Tensor
    positions: Tensor
    tables: Tensor  # for each row, where its sequence's block table begins in `blocks`
    wanted: Tensor  # the rows that need logits
    runs: tuple[Runs, ...]  # for each tile that the step uses
    blocks: Tensor
    states: StateView | None = None
