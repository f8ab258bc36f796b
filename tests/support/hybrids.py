"""Small hybrid models. No two sizes are equal, and each key head serves two value heads."""

import torch
import transformers

from support import checkpoints

FAMILIES = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
SIZES = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 24,
}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 56,
}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 4}


def build(family, tokenizer, **overrides):
    """Its text model. Most heads remember hundreds of tokens, so that a wrong state shows."""
    sizes = SIZES | ({} if family == "qwen3_5" else EXPERTS) | overrides
    model = checkpoints.build_model(family if family == "qwen3_next" else f"{family}_text", tokenizer, **sizes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-7, 0, len(parameter)))
            elif name.endswith("conv1d.weight"):
                parameter.mul_(4)
            elif name.endswith("norm.weight") and "linear_attn" not in name:  # these add 1
                parameter.sub_(1)
    return model


def save(folder, family, tokenizer, **overrides):
    """As it is published: Qwen3.5 with its vision model."""
    model = build(family, tokenizer, **overrides)
    if family != "qwen3_next":
        config = transformers.AutoConfig.for_model(
            family,
            text_config=model.config.to_dict(),
            vision_config=_VISION | {"out_hidden_size": model.config.hidden_size},
            tie_word_embeddings=model.config.tie_word_embeddings,
        )
        whole = transformers.AutoModelForImageTextToText.from_config(config)
        whole.model.language_model.load_state_dict(model.model.state_dict())
        whole.lm_head.load_state_dict(model.lm_head.state_dict())
        model = whole
    return checkpoints.save(folder, model, tokenizer)
