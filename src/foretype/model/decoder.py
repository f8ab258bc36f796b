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

    def recur(self, inputs: Rows, rates: Rows, layer: int) -> Rows:
        """Convolves queries, keys and values, updates each head's state by the delta rule, and norms what it reads."""

    def gate(self, x: Rows, logits: Rows, function: str) -> Rows:
        """Times the "sigmoid" or "silu" of logits, of which a row has one, or one for each value. May overwrite `x`."""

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
        mixed = _mix_tokens(config, ops, ops.norm(x, f"{layer}.attention_norm"), layer)  # [tokens, heads * dim]
        if config.is_last_stage and layer == config.layers - 1:
            # The last keys and values are stored, which is all that the other rows were for.
            x, mixed = ops.wanted(x), ops.wanted(mixed)
        x = ops.linear(mixed, f"{layer}.out", add_to=x)
        x = _add_mlp(config, ops, x, layer)
    return x


def _mix_tokens(config: ModelConfig, ops: Operations[Rows], normed: Rows, layer: int) -> Rows:
    if config.is_recurrent(layer):
        read = ops.recur(ops.linear(normed, f"{layer}.delta"), ops.linear(normed, f"{layer}.rates"), layer)
        return ops.gate(read, ops.linear(normed, f"{layer}.gate"), "silu")
    attended = ops.attend(ops.linear(normed, f"{layer}.qkv"), layer)  # from [tokens, (heads + 2 kv) * dim]
    return ops.gate(attended, ops.linear(normed, f"{layer}.gate"), "sigmoid") if config.delta_net else attended


def _add_mlp(config: ModelConfig, ops: Operations[Rows], x: Rows, layer: int) -> Rows:
    normed = ops.norm(x, f"{layer}.mlp_norm")
    if not config.has_experts(layer):
        return ops.linear(ops.activated_linear(normed, f"{layer}.up"), f"{layer}.down", add_to=x)
    x = ops.mix_experts(normed, layer, add_to=x)
    if config.experts and config.experts.shared_width:
        inner = ops.activated_linear(normed, f"{layer}.shared.up")
        inner = ops.gate(inner, ops.linear(normed, f"{layer}.shared.router"), "sigmoid")
        x = ops.linear(inner, f"{layer}.shared.down", add_to=x)
    return x


def run_head(config: ModelConfig, ops: HeadOperations[Rows], x: Rows) -> Rows:
    return ops.linear(ops.norm(x, "final_norm"), config.head_name)  # [wanted, vocabulary]
