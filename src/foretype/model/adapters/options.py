"""adapter_config.json. An option that is set is applied, known to change nothing after training, or refused."""

import math
import re
from typing import Annotated, Literal

import msgspec

from foretype.model.config import Json
from foretype.protocol.errors import StartupError

_Rank = Annotated[int, msgspec.Meta(ge=1)]
_Tokens = list[Annotated[int, msgspec.Meta(ge=0)]]

_WITHOUT_EFFECT = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout"),
    # The adapter's tensors show what these did. PEFT itself overrules fan_in_fan_out by the kind of layer.
    *("bias", "lora_bias", "ensure_weight_tying", "fan_in_fan_out"),
    # Each of these only qualifies another option, which is checked.
    *("megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_MERGE_IT = "merge it with PEFT's merge_and_unload, and give --model the result"
_REASONS = {
    "alora_invocation_tokens": "it acts on only some of a prompt's tokens, which merged weights cannot",
    "arrow_config": "it chooses among adapters for each token, which merged weights cannot",
}


class LoraOptions(msgspec.Struct, frozen=True):
    """Under PEFT's names, and with its defaults. A `module` is a whole name, such as model.layers.0.mlp.up_proj."""

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    base_model_name_or_path: str = ""
    revision: str | None = None  # of the base
    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    target_modules: str | list[str] = []
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    trainable_token_indices: _Tokens | dict[str, _Tokens] = []

    def rank_of(self, module: str) -> int:
        return next((rank for pattern, rank in self.rank_pattern.items() if _ends_like(module, pattern)), self.r)

    def scale_of(self, module: str) -> float:
        alphas = (alpha for pattern, alpha in self.alpha_pattern.items() if _ends_like(module, pattern))
        rank = self.rank_of(module)
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def tokens_of(self, module: str) -> list[int]:
        indices = self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((tokens for name, tokens in indices.items() if module.endswith(name)), [])

    def saves(self, module: str) -> bool:
        return module.endswith(tuple(self.modules_to_save))

    def targets_parameter(self, name: str) -> bool:
        return _is_listed(name, self.target_parameters)

    def option_against(self, module: str) -> str | None:
        """The option by which PEFT would give this module no LoRA, whatever tensors the adapter has for it."""
        if _is_listed(module, self.exclude_modules):
            return "exclude_modules"
        targets, layers = self.target_modules, self.layers_to_transform
        if targets and targets != "all-linear" and not _is_listed(module, targets):
            return "target_modules"
        if layers == [] or isinstance(targets, str) or module in targets:
            return None
        lists = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        layer = re.search(rf"(?:{'|'.join(lists)})\.(?P<number>\d+)\.", module)
        chosen = [layers] if isinstance(layers, int) else layers
        return None if layer and int(layer["number"]) in chosen else "layers_to_transform"


def parse_options(adapter: str, raw: Json) -> LoraOptions:
    def refusal(option: str, reason: str) -> StartupError:
        return StartupError(
            f"the adapter {adapter} has {option} {str(raw.get(option))[:80]}, which is not supported; {reason}"
        )

    if raw.get("peft_type") != "LORA":
        raise refusal("peft_type", "only LORA is")
    if raw.get("task_type") not in (None, "CAUSAL_LM"):
        raise refusal("task_type", "only CAUSAL_LM is")
    for option, value in raw.items():
        if option == "init_lora_weights":
            if value not in _STARTS_THAT_KEEP_THE_BASE:
                raise refusal(option, f"such a start may have changed the base's weights, so {_MERGE_IT}")
        elif value and option not in _WITHOUT_EFFECT and option not in LoraOptions.__struct_fields__:
            raise refusal(option, _REASONS.get(option, _MERGE_IT))
    try:
        options = msgspec.convert({option: value for option, value in raw.items() if value is not None}, LoraOptions)
    except msgspec.ValidationError as error:
        raise StartupError(f"cannot read adapter_config.json of {adapter}: {error}") from None
    if not all(map(math.isfinite, [options.lora_alpha, *options.alpha_pattern.values()])):
        raise StartupError(f"lora_alpha or alpha_pattern of the adapter {adapter} is not a finite number")
    for option in ("rank_pattern", "alpha_pattern", "layers_pattern", "target_modules", "exclude_modules"):
        value = getattr(options, option)
        for pattern in [value] if isinstance(value, str) else () if option.endswith("modules") else value:
            try:
                re.compile(pattern if option.endswith("modules") else f"(?:{pattern})")
            except re.error as error:
                raise refusal(option, f"it is no regular expression ({error})") from None
    return options


def _ends_like(module: str, pattern: str) -> bool:
    return bool(re.search(rf"(?:^|\.)(?:{pattern})$", module))


def _is_listed(module: str, names: str | list[str]) -> bool:
    """One string is an expression for the whole name. A list has the names' last parts."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return f".{module}".endswith(tuple(f".{name}" for name in names))
