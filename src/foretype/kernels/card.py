"""What the CUDA kernels know of their card, to choose tiles and to share work out."""

from typing import NamedTuple

import torch


class Card(NamedTuple):
    architecture: int  # the compute capability times ten, as in sm_89
    multiprocessors: int

    @property
    def programs(self) -> int:
        """How many small programs fill it."""
        return 2 * self.multiprocessors


INTERPRETER = Card(80, 4)  # few multiprocessors, but enough that small steps are split there too


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)
