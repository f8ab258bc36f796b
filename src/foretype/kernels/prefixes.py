"""For each beginning of each token, the tokens that begin the same way.

A token's probability given that its first bytes have been typed is its share among those. Samples report it for every
such beginning, so that a suggestion which is typed through can be cut again without the model.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MOST_PREFIX_BYTES = 31  # typing more of one token than this is taken to tell nothing new


class PrefixIndex:
    """The tokens that share a token's first k bytes are `order[low:high]`, by `bounds[first[token] + k - 1]`."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.order = np.array(sorted(range(len(pieces)), key=pieces.__getitem__), np.int32)
        lengths = np.minimum([len(piece) for piece in pieces], MOST_PREFIX_BYTES)
        self.first = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        self.bounds = np.empty((self.first[-1], 2), np.int32)

        letters = np.array(pieces, f"S{MOST_PREFIX_BYTES}")[self.order].view(np.uint8).reshape(len(pieces), -1)
        lengths = lengths[self.order]
        begins_group = np.zeros(len(pieces), bool)
        begins_group[0] = True
        for index in range(MOST_PREFIX_BYTES):
            is_long_enough = lengths > index
            letter = np.where(is_long_enough, letters[:, index].astype(np.int16), -1)
            begins_group[1:] |= letter[1:] != letter[:-1]
            edges = np.append(np.flatnonzero(begins_group), len(pieces))
            group = np.cumsum(begins_group)[is_long_enough] - 1
            self.bounds[self.first[self.order[is_long_enough]] + index] = np.stack([edges[group], edges[group + 1]], 1)

    def logprobs(self, logits: NDArray[np.float32], token: int) -> list[float]:
        """The token's log-probability given its first byte, its first two, and so on."""
        bounds = self.bounds[self.first[token] : self.first[token + 1]].tolist()
        if not bounds:
            return []
        start, end = bounds[0]  # each range holds the next
        # Relative to the token itself, so that no sum is 0. The limit keeps them finite.
        weights = np.exp(np.minimum(logits.take(self.order[start:end]) - logits[token], 60))
        sums = [weights[low - start : high - start].sum() for low, high in bounds]
        logprobs: list[float] = (-np.log(sums)).tolist()
        return logprobs
