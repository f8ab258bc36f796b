"""What each HTTP route makes of the fields that clients send."""

import json
import sys

import pytest

from foretype.protocol.errors import RequestError
from foretype.text.infill import Infill
from foretype_gateway.http.llama import LlamaCompletion, LlamaInfill
from foretype_gateway.http.ollama import Generate
from foretype_gateway.http.openai import ChatCompletions, Completions
from foretype_gateway.request import Chat
from foretype_gateway.validation import validate


def parse(adapter, **body):
    request = adapter(json.dumps(body).encode()).request()
    validate(request, 1000)
    return request


FILE = {"language": "rust", "path": "src/a.rs"}


@pytest.mark.parametrize(
    ("adapter", "body"),
    [
        (Completions, {"prompt": "x", "suffix": "y", **FILE}),
        (Completions, {"language": "rust", "segments": {"prefix": "x", "filepath": "src/a.rs"}}),
        (LlamaInfill, {"input_prefix": "x", **FILE}),
        (Generate, {"prompt": "x", "suffix": "y", **FILE}),
        (Generate, {"prompt": "x", "suffix": "y", "options": FILE}),
    ],
)
def test_an_infill_has_its_files_language_and_path(adapter, body):
    request = parse(adapter, **body)
    assert (request.language, request.inputs[0].path) == ("rust", "src/a.rs")


@pytest.mark.parametrize("adapter", [Completions, LlamaCompletion, Generate])
def test_a_plain_prompt_has_its_files_language_and_path(adapter):
    request = parse(adapter, prompt="x", **FILE)
    assert (request.language, request.path, request.inputs) == ("rust", "src/a.rs", ["x"])


ROUTES = {
    "completions": lambda **fields: parse(Completions, prompt="x", **fields),
    "tabby": lambda **fields: parse(Completions, segments={"prefix": "x"}, **fields),
    "chat": lambda **fields: parse(ChatCompletions, messages=[{"role": "user", "content": "x"}], **fields),
    "completion": lambda **fields: parse(LlamaCompletion, prompt="x", **fields),
    "infill": lambda **fields: parse(LlamaInfill, input_prefix="x", **fields),
    "generate": lambda **fields: parse(Generate, prompt="x", **fields),
    "options": lambda **fields: parse(Generate, prompt="x", options=fields),
}


@pytest.fixture(params=ROUTES)
def ask(request):
    return ROUTES[request.param]


TOOL = {"type": "function", "function": {"name": "f"}}
# A value that leaves it off, and one that would change the answer.
NEVER_SUPPORTED = {
    "grammar": ("", 'root ::= "a"'),
    "json_schema": (None, {}),
    "guided_json": (None, {}),
    "guided_regex": ("", "a+"),
    "guided_grammar": ("", 'root ::= "a"'),
    "structured_outputs": ({"json": None, "disable_any_whitespace": False}, {"json": {}}),
    "response_format": ({"type": "text"}, {"type": "json_object"}),
    "format": ("", "json"),
    "allowed_token_ids": (None, [1]),
    "logits_processors": ([], ["a.b"]),
    "lora": ([{"id": 0, "scale": 0}], [{"id": 0, "scale": 1}]),
    "use_beam_search": (False, True),
    "length_penalty": (1.0, 2),
    "best_of": (1, 4),
    "typical_p": (1.0, 0.7),
    "tfs_z": (1.0, 0.5),
    "top_n_sigma": (-1, 1),
    "mirostat": (0, 2),
    "dry_multiplier": (0.0, 0.8),
    "xtc_probability": (0, 0.5),
    "dynatemp_range": (0, 1),
    "adaptive_target": (-1, 0.5),
    "min_keep": (0, 5),
    "min_tokens": (0, 5),
    "stop_token_ids": ([], [3]),
    "include_stop_str_in_output": (False, True),
    "skip_special_tokens": (True, False),
    "truncate_prompt_tokens": (-1, 10),
    "prompt_embeds": (None, "AAAA"),
    "prompt_logprobs": (None, 0),
    "return_token_ids": (False, True),
    "tools": ([], [TOOL]),
    "tool_choice": ("none", "required"),
    "functions": ([], [TOOL["function"]]),
    "reasoning_effort": ("none", "high"),
    "modalities": (["text"], ["text", "audio"]),
    "web_search_options": (None, {}),
    "add_generation_prompt": (True, False),
    "continue_final_message": (False, True),
    "chat_template_kwargs": ({}, {"enable_thinking": False}),
    "think": (False, "high"),
    "images": ([], ["AAAA"]),
    "context": ([], [1]),
    "priority": (0, 5),
}


def test_a_field_that_would_change_the_answer_is_refused_by_name_unless_it_is_off(ask):
    assert ask(**{name: off for name, (off, _) in NEVER_SUPPORTED.items()}) == ask()
    for name, (_, on) in NEVER_SUPPORTED.items():
        with pytest.raises(RequestError, match=name):
            ask(**{name: on})


def test_a_field_of_another_route_is_honoured_or_refused_by_name(ask):
    plain = ask()
    fields = {"logit_bias": {"5": 1}, "logprobs": True, "n_probs": 2, "top_logprobs": 2, "echo": True, "n_cmpl": 2}
    fields |= {"context_files": [{"text": "y"}], "max_completion_tokens": 3, "n_predict": 3, "num_predict": 3}
    fields |= {"bad_words": ["a"], "guided_choice": ["a"], "phrases": "shop"}
    for name, value in (fields | {"repeat_penalty": 1.5, "n_indent": 2, "t_max_predict_ms": 5}).items():
        try:
            assert ask(**{name: value}) != plain, name
        except RequestError as error:
            assert name in str(error) or "gives one answer" in str(error)


def test_harmless_and_unknown_fields_are_taken(ask):
    harmless = {
        "user": "u",
        "store": True,
        "request_id": "r",
        "keep_alive": "5m",
        "num_ctx": 8192,
        "cache_prompt": True,
    }
    unused = {"mirostat_tau": 5.0, "dry_base": 1.75, "guided_decoding_backend": "auto", "parallel_tool_calls": True}
    assert ask(**harmless, **unused, logit_bias=[], from_the_future={"a": 1}) == ask()
    assert ask(min_tokens=5, ignore_eos=True) == ask(ignore_eos=True)


def test_whole_numbers_may_be_written_as_floats(ask):
    for name in ("max_tokens", "num_predict", "n_predict", "top_k", "seed", "repeat_last_n"):
        assert repr(ask(**{name: 3.0})) == repr(ask(**{name: 3})) != repr(ask())
        with pytest.raises(RequestError, match=name):
            ask(**{name: 3.5})


def test_the_usual_ways_to_say_off(ask):
    off = {"top_k": -1, "seed": -1, "repeat_last_n": -1, "repeat_penalty": 0, "t_max_predict_ms": -1}
    request = ask(**off, max_tokens=-1)
    assert (request.sampling, request.ending.time_limit_ms) == (ask().sampling, 0)
    assert request.ending.max_tokens == sys.maxsize
    assert not ask(repeat_last_n=0, repeat_penalty=2, presence_penalty=1).sampling.penalizes


def test_ollamas_route_takes_the_nearest_value_that_has_a_meaning():
    request = ROUTES["options"](num_predict=-5, top_k=-5, temperature=-1, top_p=1.5)
    sampling = request.sampling
    assert (request.ending.max_tokens, sampling.top_k, sampling.temperature, sampling.top_p) == (sys.maxsize, 0, 0, 1)


def test_a_routes_own_name_for_the_length_comes_first():
    lengths = {"max_tokens": 1, "n_predict": 2, "num_predict": 3}
    assert [ROUTES[name](**lengths).ending.max_tokens for name in ("completions", "infill", "options")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("completions", {"add_special_tokens": False}, "add_special_tokens"),
        ("chat", {"add_special_tokens": True}, "add_special_tokens"),
        ("completion", {"suffix": "y"}, "suffix"),
        ("tabby", {"suffix": "y"}, "suffix"),
        ("generate", {"raw": True, "system": "s"}, "system"),
        ("completions", {"min_tokens": 5, "ignore_eos": True, "stop": "a"}, "min_tokens"),
        ("completions", {"typical_p": "low"}, "typical_p"),
    ],
)
def test_what_only_some_routes_refuse(route, fields, named):
    with pytest.raises(RequestError, match=named):
        ROUTES[route](**fields)


def test_a_chats_earlier_tool_calls_are_not_dropped_in_silence():
    with pytest.raises(RequestError, match="tool_calls"):
        parse(ChatCompletions, messages=[{"role": "assistant", "tool_calls": [TOOL]}])


@pytest.mark.parametrize(
    ("fields", "given"),
    [
        ({"suffix": ""}, Infill("x", "", may_be_raw=True)),
        ({"suffix": None}, "x"),
        ({"suffix": "y", "raw": True}, "x"),
        ({"suffix": "y", "system": "s"}, Infill("x", "y")),
        ({"suffix": "", "system": "s", "template": ""}, Chat([("system", "s"), ("user", "x")])),
        ({"options": {"prompt": "other", "suffix": "y"}}, "x"),
    ],
)
def test_what_ollamas_route_asks_the_model(fields, given):
    assert ROUTES["generate"](**fields).inputs == [given]


def test_a_time_to_aim_for_is_read_and_checked(ask):
    assert ask().ending.answer_within_ms is None and ask(answer_within_ms=0).ending.answer_within_ms == 0
    assert ask(t_max_prompt_ms=500).plugin.default_answer_within_ms == 500
    assert ask(t_max_prompt_ms=-1).plugin == ask().plugin
    for wrong in (-1, 3_600_001, "soon"):
        with pytest.raises(RequestError, match="answer_within_ms"):
            ask(answer_within_ms=wrong)
