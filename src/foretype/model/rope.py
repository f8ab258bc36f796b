"""The rotary position tables."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretype.model.config import Json, ModelConfig
from foretype.model.tensors import Floats


def rotary_tables(config: ModelConfig, positions: int) -> dict[int, Floats]:
    """By the window of the layers that use each. Empty where positions are learned."""
    if not config.rope:
        return {}
    usual = _table(config.rope, config.rotated_dim, positions)
    windowed = _table(config.windowed_rope, config.rotated_dim, positions) if config.windowed_rope else usual
    return {window: windowed if window else usual for window in set(config.windows)}


def _table(rope: Json, dim: int, positions: int) -> Floats:
    """[positions, dim]: cosines, then sines. Angles are rounded to float32, as they were in training."""
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    speeds: NDArray[Any] = 1 / (float(rope["rope_theta"]) ** exponents.astype(np.float64)).astype(np.float32)
    gain = 1.0
    match rope["rope_type"]:  # "dynamic" only differs from the default beyond the context that we serve
        case "linear":
            speeds = speeds / rope["factor"]
        case "llama3":
            turns = rope["original_max_position_embeddings"] * speeds / (2 * math.pi)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            speeds = _slow_down(speeds, rope["factor"], share=1 - (turns - low) / (high - low))
        case "yarn":
            speeds = _slow_down(speeds, rope["factor"], share=_yarn_ramp(rope, dim))
            gain = _yarn_gain(rope) * rope.get("attn_factor", 1)  # vLLM's option, which some configs are written for
    if "divisors" in rope:  # a GGUF file gives its scaling as one number for each pair
        speeds = speeds / np.asarray(rope["divisors"], np.float32)
    angles = np.outer(np.arange(positions, dtype=np.float32), speeds.astype(np.float32)).astype(np.float64)
    return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * gain, np.float32)


def _slow_down(speeds: Floats, factor: float, share: Floats) -> Floats:
    share = np.clip(share, 0, 1)
    return np.asarray(speeds / factor * share + speeds * (1 - share), np.float32)


def _yarn_ramp(rope: Json, dim: int) -> Floats:
    def pair_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return dim / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast", 32)), pair_that_turns(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return ((np.arange(dim // 2) - first) / max(last - first, 1e-3)).astype(np.float32)


def _yarn_gain(rope: Json) -> float:
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
