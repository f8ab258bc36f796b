"""Prints a JSON line for each kernel that the CUDA runner's graphs launch on a card, with what its machine code takes.

Usage, in the tests' folder and with no GPU needed: python -m support.compile_kernels L4 H100
"""

import json
import re
import sys

import torch

from foretype.kernels.backend import Capacity
from foretype.kernels.cuda import fused
from foretype.kernels.cuda.attention_tiles import choose_tiles
from foretype.kv.device_memory import DeviceMemory
from foretype.model.families import parse_config
from foretype.protocol.request import SamplingParams
from foretype.runner.cuda.runner import CudaRunner
from foretype.runner.plan import SlotSetup, SlotSpan, StepPlan
from support.real_shapes import CONFIGS, HYBRID_CONFIGS, model_without_weights
from support.stand_in_gpu import CARDS, compile_launches, machine_code

CAPACITY = Capacity(context=4096, step_tokens=2048, sequences=256, blocks=1024, sampled_limit=256)
# Tokens of each span: one editor decodes; 16 do, beside two tails; two longer tails; a prompt's chunk.
STEPS = ([1], [1] * 16 + [3, 12], [100], [250], [2048])
# Products take a matrix's sizes at run time, so each kind of weights needs only one model.
CASES = [
    *((name, {}) for name in CONFIGS | HYBRID_CONFIGS),
    ("Qwen2.5-Coder-7B", {"kind": "4 bits with offsets", "fp8_kv": True}),
    ("Qwen2.5-Coder-1.5B", {"kind": "6 bits"}),
    ("Qwen3-Coder-30B-A3B", {"kind": "fp8 in blocks", "only": "experts"}),
]


def launch_steps(card, name, options):
    two_layers = {"num_hidden_layers": 2, "full_attention_interval": 2}
    model = model_without_weights((CONFIGS | HYBRID_CONFIGS)[name] | two_layers, card, **options)
    runner = CudaRunner(model, DeviceMemory(1, model.block_bytes, model.device), CAPACITY, graphs=True)
    for counts in STEPS:
        spans = [SlotSpan(slot, 2000, [0] * count, 1) for slot, count in enumerate(counts)]
        runner.submit(StepPlan(spans, [SlotSetup(span.slot, SamplingParams(), 0, None) for span in spans]))
        runner.collect()
    return model


def launch_the_rest():
    """What none of those models has."""
    bigcode = {"model_type": "gpt_bigcode", "n_embd": 64, "n_head": 1, "n_layer": 1, "n_positions": 8, "vocab_size": 8}
    config, rows = parse_config(bigcode | {"activation_function": "gelu"}), torch.zeros(1, 256, dtype=torch.bfloat16)
    fused.norm(rows, torch.ones(256), torch.ones(256), config)
    fused.activate(rows, config, gains=torch.ones(256))
    fused.copy_rows(*[torch.zeros(2, 4096, dtype=torch.uint8), torch.zeros(1, dtype=torch.int64)] * 2)


def report(card_name, case, launches, tiles=()):
    for launch in {launch.compiled: launch for launch in launches}.values():
        ptx = launch.compiled.asm["ptx"]
        facts = {
            "card": card_name,
            "case": case,
            "kernel": launch.name,
            "constants": {name: value for name, value in launch.arguments.items() if name.isupper()},
            "products": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]+", ptx))),
            "loads_ahead": bool(re.search(r"cp\.async\.c[ag]\.shared\.global.*, 0x10\b", ptx)),  # 16 bytes at a time
            "vector_loads": "ld.global.v4" in ptx,
            "rows_in_fp8": launch.arguments.get("x_scales") is not None,
        }
        if launch.name == "_attend":
            tile = next(tile for tile in tiles if tile.rows == launch.arguments["ROWS"])
            facts["planned_blocks_on_sm"] = tile.programs // CARDS[card_name].multiprocessors
        print(json.dumps(facts | machine_code(launch.compiled)._asdict()))
    launches.clear()


if __name__ == "__main__":
    # torch's products are slow on a CPU, and not ours.
    torch.nn.functional.linear = lambda x, weight, bias=None: x.new_empty(len(x), len(weight))
    torch.mm = torch.addmm = lambda *_, out: out
    torch.Tensor.addmm_ = lambda self, *_: self
    for card_name in sys.argv[1:]:
        launches = compile_launches(CARDS[card_name])
        for name, options in CASES:
            model = launch_steps(CARDS[card_name], name, options)
            report(card_name, " ".join([name, *map(str, options.items())]), launches, choose_tiles(model))
        launch_the_rest()
        report(card_name, "others", launches)
