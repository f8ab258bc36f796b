"""Small real checkpoints, written by transformers and tokenizers."""

import json
from itertools import pairwise

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.tokenizing import LLAMA_SIZES, vocabulary_config

SMOL = "HuggingFaceTB/SmolLM2-135M"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def build_model(family, tokenizer, seed=0, **overrides):
    """No size is a multiple of a tile, and no norm or bias has its neutral value."""
    sizes = vocabulary_config(tokenizer)
    if family in ("gpt2", "gpt_bigcode"):
        sizes |= {"n_embd": 120, "n_head": 6, "n_layer": 2, "n_inner": 150, "n_positions": 512}
    else:
        sizes |= LLAMA_SIZES
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | overrides)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight") and family != "gemma"  # whose norms add 1
            parameter.copy_(torch.randn_like(parameter) * 0.15 + is_scale)
    return model.eval()


def save(folder, model, tokenizer, dtype=torch.float32, **options):
    model.to(dtype).save_pretrained(folder, **options)
    tokenizer.save(str(folder / "tokenizer.json"))
    if tokenizer.token_to_id("<|im_start|>"):
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    return folder


def edit(folder, tensors=(), **config):
    """Adds or replaces tensors, and entries of config.json."""
    weights = load_file(folder / "model.safetensors") | dict(tensors)
    save_file(weights, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def save_parrot(folder, tokenizer, scripts):
    """A Llama that recites: after each token of a script it gives the next. No token may have two successors."""
    model = build_model("llama", tokenizer, tie_word_embeddings=False)
    successors = {}
    for script in scripts:
        for token, following in pairwise(script):
            assert successors.setdefault(token, following) == following, tokenizer.id_to_token(token)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.norm.weight.fill_(1)
        model.lm_head.weight.mul_(0.01)
        for token, following in successors.items():
            model.lm_head.weight[following] += model.model.embed_tokens.weight[token]
    return save(folder, model, tokenizer)


def load_oracle(name):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def load_oracle_tokenizer(name):
    """tokenizer.json as it stands. AutoTokenizer rebuilds some from their class, and loses pre-tokenizer stages."""
    return transformers.PreTrainedTokenizerFast.from_pretrained(name)


def oracle_logits(model, tokens):
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0].numpy()


def assert_greedy(model, prompt, answer, near_tie=1e-3):
    """Every token is the one that transformers ranks first, or all but tied with it."""
    rows = oracle_logits(model, prompt + answer)[len(prompt) - 1 : -1]
    assert answer
    for position, (row, token) in enumerate(zip(rows, answer, strict=True)):
        assert row.max() - row[token] <= near_tie, f"token {position}"
