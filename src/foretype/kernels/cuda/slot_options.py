"""How a slot's sampling options lie in device memory. The constants are offsets from the start of its line."""

import math
import struct

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from foretype.kernels.sampler import HOPELESS
from foretype.protocol.request import MAX_LOGIT_BIASES, SamplingParams

# A slot's options, in 32-bit words: six floats, the seed, eight integers, and then the biases' tokens and values.
_OPTIONS = struct.Struct("<6fQ8i")
TEMPERATURE = tl.constexpr(0)
TOP_P = tl.constexpr(1)
LOG_MIN_P = tl.constexpr(2)
PRESENCE = tl.constexpr(3)
FREQUENCY = tl.constexpr(4)
REPETITION = tl.constexpr(5)
SEED = tl.constexpr(6)
TOP_K = tl.constexpr(8)
WINDOW = tl.constexpr(9)
PROMPT_LENGTH = tl.constexpr(10)
ALTERNATIVES = tl.constexpr(11)
REPORTS_FILTERED = tl.constexpr(12)
IS_ADJUSTED = tl.constexpr(13)
REPORTS_PREFIXES = tl.constexpr(14)
BIAS_COUNT = tl.constexpr(15)
BIASES = tl.constexpr(16)
OPTION_WORDS = _OPTIONS.size // 4 + 2 * MAX_LOGIT_BIASES
HISTORY = tl.constexpr(OPTION_WORDS)  # the slot's tokens follow

_LARGEST_WORD = 2**31 - 1


def pack_options(
    sampling: SamplingParams, prompt_length: int, alternatives: int | None, reports_prefixes: bool = False
) -> NDArray[np.int32]:
    packed = _OPTIONS.pack(
        sampling.temperature,
        sampling.top_p,
        math.log(sampling.min_p) if sampling.min_p else HOPELESS,
        sampling.presence_penalty,
        sampling.frequency_penalty,
        sampling.repetition_penalty,
        sampling.seed,
        min(sampling.top_k, _LARGEST_WORD),
        min(sampling.penalty_window, _LARGEST_WORD),
        prompt_length,
        -1 if alternatives is None else alternatives,
        sampling.reports_filtered,
        sampling.penalizes or bool(sampling.logit_bias),
        reports_prefixes,
        len(sampling.logit_bias),
    )
    biases = b"".join(struct.pack("<if", token, bias) for token, bias in sampling.logit_bias)
    return np.frombuffer(packed + biases, np.int32)


@triton.jit
def float_option(options: tl.tensor, word: tl.tensor) -> tl.tensor:
    return tl.load(options + word).to(tl.float32, bitcast=True)
