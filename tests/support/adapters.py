"""LoRA adapters that PEFT has really trained, and PEFT's own logits with them."""

import json
import warnings

import peft
import torch
from safetensors.torch import load_file, save_file

from support import checkpoints

TOKENS = [3, 5, *range(20, 680, 11), 5, 4]


def train(base, folder, vocab_size=None, tokens=TOKENS, **options):
    """`base` is a checkpoint's folder. With `vocab_size`, its embeddings are resized first."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):  # PEFT has advice on tied weights and on Conv1D
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options)
        model = peft.get_peft_model(_load(base, vocab_size), config)
        optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.02)
        batch = torch.tensor([tokens])
        for _ in range(3):
            logits = model(input_ids=batch, use_cache=False).logits
            torch.nn.functional.cross_entropy(logits[0, :-1], batch[0, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder)
    return folder


def load_oracle(base, folder, vocab_size=None):
    """From the files, and not merged."""
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(_load(base, vocab_size), folder).eval()


def edit(folder, tensors=(), **options):
    """Adds or replaces tensors, and entries of adapter_config.json. None removes a tensor."""
    weights = load_file(folder / "adapter_model.safetensors")
    weights |= {f"base_model.model.{name}": tensor for name, tensor in dict(tensors).items()}
    save_file({name: tensor for name, tensor in weights.items() if tensor is not None}, folder / "new")
    (folder / "new").replace(folder / "adapter_model.safetensors")
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    return folder


def _load(base, vocab_size):
    model = checkpoints.load_oracle(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return model
