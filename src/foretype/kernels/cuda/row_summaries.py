"""The one pass over all logits, split over many programs, which leaves a summary of each row.

For each group of adjacent tokens it leaves the highest logit and the sum of exponentials. The sampling kernel works
from those, and reads only the groups that can matter.

For the ranking it leaves the best token of each class of ids, which are equal modulo RANKED_TOKENS. Groups would not
do, as common tokens have adjacent ids. A ranking may miss a token, but only drafts use it.
"""

import triton
import triton.language as tl

from foretype.kernels.cuda.slot_options import IS_ADJUSTED

CHUNK = tl.constexpr(8192)  # tokens that one program reads
GROUP = tl.constexpr(128)
RANKED_TOKENS = tl.constexpr(512)
LOWEST = tl.constexpr(-3e38)  # stands in for -inf where that would give NaN

# A row's summary has these lines, each with a float for each group.
MAXIMA = tl.constexpr(0)
ADJUSTED_MAXIMA = tl.constexpr(1)  # after penalties and biases, if the row has any
MASSES = tl.constexpr(2)  # the sum of exp(logit - the group's maximum)
SUMMARY_LINES = tl.constexpr(3)

# A class's best is a float whose lowest bits say which token of the class it is. Logits of 16 bits do not use them.
_PLACE_BITS = tl.constexpr(2**13 - 1)


@triton.jit
def summarize(
    logits: tl.tensor,
    adjusted: tl.tensor,
    slots: tl.tensor,
    slot_words: tl.tensor,
    row_slots: tl.tensor,
    first_samples: tl.tensor,
    vocabulary: tl.tensor,
    summaries: tl.tensor,
    class_bests: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program for each chunk of each row. WIDTH is CHUNK, or less if that covers the row."""
    chunk, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    if tl.load(first_samples + row) == tl.load(first_samples + row + 1):  # padding
        return
    tokens = chunk * WIDTH + tl.arange(0, WIDTH)
    summary = summaries + row * SUMMARY_LINES * GROUPS + chunk * (WIDTH // GROUP) + tl.arange(0, WIDTH // GROUP)
    values = tl.load(logits + row * vocabulary + tokens, mask=tokens < vocabulary, other=float("-inf")).to(tl.float32)
    values = tl.where(values == values, values, float("-inf"))  # NaN is never chosen

    grouped = tl.reshape(values, [WIDTH // GROUP, GROUP])
    maxima = tl.max(grouped, 1)
    tl.store(summary + MAXIMA * GROUPS, maxima)
    tl.store(summary + MASSES * GROUPS, tl.sum(tl.exp(grouped - tl.maximum(maxima, LOWEST)[:, None]), 1))

    finite = tl.minimum(tl.maximum(values, LOWEST), -LOWEST)
    marked = (finite.to(tl.int32, bitcast=True) & (-1 - _PLACE_BITS)) | (tokens // RANKED_TOKENS)
    bests = tl.max(tl.reshape(marked.to(tl.float32, bitcast=True), [WIDTH // RANKED_TOKENS, RANKED_TOKENS]), 0)
    tl.store(class_bests + (row * tl.num_programs(0) + chunk) * RANKED_TOKENS + tl.arange(0, RANKED_TOKENS), bests)

    if tl.load(slots + tl.load(row_slots + row) * slot_words + IS_ADJUSTED) != 0:
        values = tl.load(adjusted + row * vocabulary + tokens, mask=tokens < vocabulary, other=float("-inf"))
        values = tl.where(values == values, values, float("-inf"))
        tl.store(summary + ADJUSTED_MAXIMA * GROUPS, tl.max(tl.reshape(values, [WIDTH // GROUP, GROUP]), 1))


@triton.jit
def best_of_each_class(
    class_bests: tl.tensor, row: tl.tensor, vocabulary: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    """A token for each class, from what the row's chunks left.

    Marks make a negative number lower, so a class with no finite logit gives its first id, and none beyond the row.
    """
    classes, chunks = tl.arange(0, RANKED_TOKENS), tl.arange(0, (GROUPS * GROUP + CHUNK - 1) // CHUNK)[:, None]
    count = (vocabulary + CHUNK - 1) // CHUNK
    pointers = class_bests + (row * count + chunks) * RANKED_TOKENS + classes[None, :]
    bests = tl.max(tl.load(pointers, mask=chunks < count, other=float("-inf")), 0)
    return (bests.to(tl.int32, bitcast=True) & _PLACE_BITS) * RANKED_TOKENS + classes
