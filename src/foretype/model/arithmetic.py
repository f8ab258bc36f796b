"""How a worker computes: the values of --precision and --quantize."""

from typing import Literal, NamedTuple

Precision = Literal["fast", "exact"]
Quantize = Literal["none", "int8", "int4"]


class Arithmetic(NamedTuple):
    precision: Precision = "fast"
    quantize: Quantize = "none"

    @property
    def name(self) -> str:
        return self.precision if self.quantize == "none" else f"{self.precision}-{self.quantize}"
