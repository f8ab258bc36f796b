"""The one decoder definition. Every supported family is this function under a different config."""

from typing import Protocol, TypeVar

from foretype.model.config import ModelConfig

Rows = TypeVar("Rows")


class HeadOperations(Protocol[Rows]):
    """Those that know nothing of the step."""

    def norm(self, x: Rows, weight: str) -> Rows: ...

    def linear(self, x: Rows, weight: str, add_to: Rows | None = None) -> Rows:
        """May overwrite `add_to`."""


class Operations(HeadOperations[Rows], Protocol):
    """What a back end provides. `Rows` holds one vector for each token of the step; weights go by name."""

    def embed(self) -> Rows:
        """The step's tokens times `embedding_scale`, plus their learned positions where the model has those."""

    def received(self) -> Rows:
        """What the pipeline's previous stage gave for this step."""

    def activated_linear(self, x: Rows, weight: str) -> Rows:
        """The MLP's first half, gate included."""

    def mix_experts(self, x: Rows, layer: int, add_to: Rows) -> Rows:
        """Runs each row through the experts that the router chooses, and adds their weighted results."""

    def attend(self, qkv: Rows, layer: int) -> Rows:
        """Norms and rotates queries and keys, stores keys and values in the cache, and attends over it."""

    def wanted(self, x: Rows) -> Rows:
        """Keeps the rows whose logits the step asked for."""


def decode(config: ModelConfig, ops: Operations[Rows]) -> Rows:
    """Gives the wanted rows' logits. A stage that is not the last gives every row's residual."""
    x = run_layers(config, ops)
    return run_head(config, ops, x) if config.is_last_stage else x


def run_layers(config: ModelConfig, ops: Operations[Rows]) -> Rows:
    """Gives the residual: of the wanted rows in the last stage, and of every row in the others."""
    x = ops.embed() if config.is_first_stage else ops.received()  # [tokens, hidden]
    for layer in range(config.layers):
        qkv = ops.linear(ops.norm(x, f"{layer}.attention_norm"), f"{layer}.qkv")  # [tokens, (heads + 2 kv) * dim]
        attended = ops.attend(qkv, layer)  # [tokens, heads * dim]
        if config.is_last_stage and layer == config.layers - 1:
            # The last keys and values are stored, which is all that the other rows were for.
            x, attended = ops.wanted(x), ops.wanted(attended)
        x = ops.linear(attended, f"{layer}.out", add_to=x)
        normed = ops.norm(x, f"{layer}.mlp_norm")
        if config.has_experts(layer):
            x = ops.mix_experts(normed, layer, add_to=x)
        else:
            x = ops.linear(ops.activated_linear(normed, f"{layer}.up"), f"{layer}.down", add_to=x)
    return x


def run_head(config: ModelConfig, ops: HeadOperations[Rows], x: Rows) -> Rows:
    return ops.linear(ops.norm(x, "final_norm"), config.head_name)  # [wanted, vocabulary]
