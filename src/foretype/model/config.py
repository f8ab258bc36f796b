"""A model's shape and arithmetic, in the one decoder's terms. families.py reads them from config.json."""

import math
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. A router chooses a few of the gated MLPs for each token, and weighs their results."""

    count: int
    active: int  # for each token
    width: int
    normalized: bool  # whether the chosen experts' weights are scaled to add up to 1
    layers: frozenset[int]  # the others have one dense MLP
    shared_width: int = 0  # of one more MLP that every token goes through, behind a gate of its own


@dataclass(frozen=True)
class DeltaNet:
    """Gated delta net layers. In place of KV, each value head keeps one matrix that every token updates."""

    key_heads: int  # there are as many query heads. Each serves a run of value heads.
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the short convolution: a token, and those just before it
    layers: frozenset[int]  # the others have attention

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """A token's queries, keys and values."""
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class ModelConfig:
    family: str
    vocab_size: int
    context: int
    hidden: int
    intermediate: int  # a dense MLP's width
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # for each layer, how many positions attention sees; 0 for all
    norm_eps: float
    activation: str  # "silu", "gelu", or "gelu_tanh" for its approximation
    gated: bool
    centered_norm: bool  # LayerNorm rather than RMSNorm
    tied_head: bool
    attention_scale: float
    biased: frozenset[str]  # the matrices and norms that have a bias, by the decoder's names
    rope: Json = field(default_factory=dict)  # empty when positions are learned
    windowed_rope: Json = field(default_factory=dict)  # if layers with a window rotate at other speeds
    normed_heads: bool = False  # queries and keys are normed, head by head
    rotated_share: float = 1.0  # of a head's dimensions, from its start
    experts: Experts | None = None
    delta_net: DeltaNet | None = None  # of a hybrid model, in which attention's output has a gate too
    embedding_scale: float = 1.0
    # These two are folded into the norms' weights as they are read, so no back end sees them.
    norm_offset: float = 0.0  # added to every norm's weight
    logit_scale: float = 1.0
    # False for a family that only transformers can run. Its config gives only the sizes of its vocabulary and KV.
    is_native: bool = True
    # A pipeline's stage has some of the layers, and numbers them from 0.
    first_layer: int = 0  # in the whole model
    is_last_stage: bool = True

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def kv_layers(self) -> int:
        return self.layers - (len(self.delta_net.layers) if self.delta_net else 0)

    @property
    def rotated_dim(self) -> int:
        return int(self.head_dim * self.rotated_share)

    @property
    def is_first_stage(self) -> bool:
        return self.first_layer == 0

    @property
    def head_name(self) -> str:
        return "embed" if self.tied_head else "head"

    @property
    def doubling_position(self) -> float:
        """About where in a prompt a token's attention takes as many multiplications as its weights do."""
        if not (self.is_native and self.heads):
            return math.inf
        mlp_width = self.experts.active * self.experts.width if self.experts else self.intermediate
        weights = self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + (2 + self.gated) * mlp_width)
        return weights * self.layers / (2 * self.heads * self.head_dim * self.kv_layers)

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def is_recurrent(self, layer: int) -> bool:
        return self.delta_net is not None and layer in self.delta_net.layers

    def index_in_cache(self, layer: int) -> int:
        """Among the layers that keep KV, or among those that keep a state."""
        return sum(self.is_recurrent(before) == self.is_recurrent(layer) for before in range(layer))
