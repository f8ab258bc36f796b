"""The tiles of attention, for each architecture and size of head.

A tile's rows are a run's tokens times the query heads that share one KV head. A span that fits the narrow tile takes
it, and is bound by the reading of its context. Any longer span is cut into runs for the wide tile, since each run reads
the whole context again.
"""

from typing import NamedTuple

import torch

from foretype.kernels.card import Card
from foretype.model.config import ModelConfig

_LEAST_SIDE = 16  # of a product on the matrix units


class Tile(NamedTuple):
    tokens: int  # the most in a run
    rows: int
    keys: int  # that a program scores at a time
    warps: int
    stages: int  # of Triton's pipeline. Block numbers are loaded ahead of their keys, so 5 keep two tiles in flight.
    programs: int  # that the card runs at once


class Tiles(NamedTuple):
    narrow: Tile
    wide: Tile


class _Shape(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    blocks_on_sm: int


_NARROW = _Shape(32, 32, 4, 5, 2)
_WIDE = _Shape(128, 32, 8, 5, 1)


def choose_tiles(config: ModelConfig, dtype: torch.dtype, card: Card) -> Tiles:
    group = config.heads // config.kv_heads

    def tile(shape: _Shape) -> Tile:
        rows = max(shape.rows, _power_of_two(group))
        return Tile(
            rows // group, rows, shape.keys, shape.warps, shape.stages, shape.blocks_on_sm * card.multiprocessors
        )

    return Tiles(tile(_NARROW), tile(_WIDE))


def padded_dim(config: ModelConfig) -> int:
    return max(_power_of_two(config.head_dim), _LEAST_SIDE)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
