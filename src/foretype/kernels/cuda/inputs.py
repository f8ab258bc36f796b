"""What the kernels read of a step."""

from typing import NamedTuple

from torch import Tensor


class StepView(NamedTuple):
    """Integers on the device. A padding row has table -1 and a padding run is empty; kernels skip both."""

    tokens: Tensor
    positions: Tensor
    tables: Tensor  # for each row, where its sequence's block table begins in `blocks`
    wanted: Tensor  # the rows that need logits
    runs: Tensor  # the first row of each run of one sequence's rows that attends together, and then the end
    blocks: Tensor
    run_tokens: int  # the most rows in a run
