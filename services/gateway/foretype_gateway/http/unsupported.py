"""The fields of OpenAI's, vLLM's, llama-server's and Ollama's APIs that would change an answer.

A route honours the ones that its body declares. It refuses any other by name, unless the value leaves it turned off.
Fields that change no answer are not listed, and nor are those that only tune a listed one, such as `mirostat_tau`.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any

from foretype.protocol.errors import invalid

_IsOff = Callable[[Any], bool]


def _empty(value: Any) -> bool:
    return not value


def _one_of(*neutral: object) -> _IsOff:
    return lambda value: value in neutral


def _number(is_off: Callable[[float], bool]) -> _IsOff:
    return lambda value: isinstance(value, int | float) and is_off(value)


def _nothing_set(options: Any) -> bool:
    return isinstance(options, dict) and all(value is None or value is False for value in options.values())


def _plain_text(response_format: Any) -> bool:
    return isinstance(response_format, dict) and response_format.get("type", "text") == "text"


def _no_adapter(lora: Any) -> bool:
    return isinstance(lora, list) and all(isinstance(each, dict) and each.get("scale") == 0 for each in lora)


_IS_OFF: dict[str, _IsOff] = {
    # Constraints on the text. An empty schema is one too: it asks for any JSON.
    "response_format": _plain_text,
    "structured_outputs": _nothing_set,
    **dict.fromkeys(("json_schema", "guided_json", "format"), _one_of("")),
    **dict.fromkeys(("grammar", "guided_grammar", "guided_regex", "structural_tag"), _empty),
    **dict.fromkeys(("allowed_token_ids", "logit_bias", "logits_processors", "vllm_xargs"), _empty),
    # Other ways to choose tokens.
    **dict.fromkeys(("typical_p", "tfs_z"), _number(lambda value: value >= 1)),
    **dict.fromkeys(("dynatemp_range", "top_n_sigma"), _number(lambda value: value <= 0)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "use_beam_search", "watermarking"), _empty),
    "adaptive_target": _number(lambda value: value < 0),
    "min_keep": _number(lambda value: value <= 1),
    "length_penalty": _one_of(1),
    # Where the answer ends, and what is shown of it.
    **dict.fromkeys(("min_tokens", "stop_token_ids", "include_stop_str_in_output", "repetition_detection"), _empty),
    **dict.fromkeys(("echo", "preserved_tokens"), _empty),
    "skip_special_tokens": _one_of(True),
    # Other weights.
    "lora": _no_adapter,
    # More input, or another way to lay it out. `input_prefix` and its like count only on /infill, in llama-server too.
    **dict.fromkeys(("suffix", "context_files", "context"), _empty),
    **dict.fromkeys(("prompt_embeds", "images", "image_data", "documents"), _empty),
    **dict.fromkeys(("template", "chat_template", "chat_template_kwargs", "generation_prompt"), _empty),
    "add_generation_prompt": _one_of(True),
    "continue_final_message": _empty,
    "truncate_prompt_tokens": _one_of(-1),
    # Tools, reasoning, and answers that are not text.
    **dict.fromkeys(("tools", "functions", "think", "audio", "moderation", "width", "height", "steps"), _empty),
    **dict.fromkeys(("tool_choice", "function_call"), _one_of("none", "auto")),
    **dict.fromkeys(("thinking_token_budget", "reasoning_budget_tokens"), _one_of(-1)),
    "web_search_options": _one_of(),
    "reasoning_effort": _one_of("none"),
    "verbosity": _one_of("medium"),
    "modalities": _one_of([], ["text"]),
    # More in the reply than the text.
    **dict.fromkeys(("logprobs", "top_logprobs", "logprob_token_ids", "n_probs", "post_sampling_probs"), _empty),
    **dict.fromkeys(("return_tokens", "return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"), _empty),
    "prompt_logprobs": _one_of(),
    "_debug_render_only": _empty,
}


def refuse_unsupported(fields: Mapping[str, Any], honoured: Container[str]) -> None:
    for name, value in fields.items():
        if name in _IS_OFF and name not in honoured and not _IS_OFF[name](value) and not _is_moot(name, fields):
            raise invalid(f"{name} is not supported on this route; leave it out")


def _is_moot(name: str, fields: Mapping[str, Any]) -> bool:
    """Load generators send `min_tokens` beside `ignore_eos`, with which no answer ends early anyway."""
    return name == "min_tokens" and fields.get("ignore_eos") is True and not fields.get("stop")
