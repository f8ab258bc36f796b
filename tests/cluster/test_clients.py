"""The requests that editor plug-ins and load generators send, reproduced, and what each needs back."""

import json

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from support import checkpoints, tokenizing
from support.cluster import running_cluster

NAME = "Qwen/Qwen2.5-Coder-1.5B"
ANSWER = "5 omega\n\t7"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, byte_tokenizer, tiny):
    script = byte_tokenizer.encode(f"<|fim_middle|>{ANSWER}<|fim_pad|>").ids
    parrot = checkpoints.save_parrot(tmp_path_factory.mktemp("parrot"), byte_tokenizer, [script])
    with running_cluster(model=f"{NAME}={parrot},chat={tiny}", alias="code", prefill=0) as cluster:
        yield cluster


MARKED = "<|fim_prefix|>x = [\n<|fim_suffix|>\n<|fim_middle|>"
VIM_FIELDS = [
    "content",
    "timings/prompt_n",
    "timings/prompt_ms",
    "timings/predicted_per_second",
    "truncated",
    "tokens_cached",
]
VIM = {
    "input_prefix": "import os\n",
    "input_suffix": "\n",
    "input_extra": [{"filename": "a.py", "text": "A = 1\n", "time": [1, 2]}],
    "prompt": "",
    "n_predict": 128,
    "stop": [],
    "n_indent": 0,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
    "id_slot": 0,
    "response_fields": VIM_FIELDS,
    "model": "",
}


def test_continue(cluster):
    [model, _] = cluster.request("/v1/models").json["data"]
    assert (model["id"], model["max_model_len"]) == (NAME, 512)
    stops = [
        "<|endoftext|>",
        "<|fim_prefix|>",
        "<|fim_middle|>",
        "/src/",
        "#- coding: utf-8",
        "```",
        "\n\n",
        "\r\n\r\n",
    ]
    reply = cluster.post(MARKED, model=NAME, max_tokens=4096, temperature=0.01, stream=True, stop=stops)
    assert reply.text == ANSWER and reply.raw.endswith(b"data: [DONE]\n\n")
    events = cluster.request("/completion", {"prompt": MARKED, "n_predict": 4096, "stream": True, "stop": stops}).events
    assert "".join(event["content"] for event in events) == ANSWER


def test_llama_vim(cluster):
    reply = cluster.request("/infill", VIM)
    assert reply.raw.startswith(b'{"content":"') and reply.json["content"] == ANSWER and list(reply.json) == VIM_FIELDS
    assert cluster.request("/infill", VIM | {"prompt": "5 om"}).json["content"] == "ega\n\t7"
    assert cluster.request("/infill", VIM | {"n_indent": 2}).json["content"] == "5 omega"


def test_llama_vims_time_limit_only_ends_a_suggestion_after_a_line_break(cluster):
    hurried = VIM | {"input_prefix": "hurried\n", "t_max_predict_ms": 1e-6}
    assert cluster.request("/infill", hurried).json["content"] == "5 omega\n"


def test_llama_vims_warm_up_fills_the_cache(cluster):
    extra = [{"filename": "b.py", "text": tokenizing.source("bisect")[:400]}]
    warm_up = {"input_extra": extra, "n_predict": 0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}
    assert cluster.request("/infill", warm_up).json["content"] == ""
    assert cluster.request("/infill", VIM | {"input_extra": extra}).json["tokens_cached"] > 150


def test_llama_vscode(cluster):
    assert cluster.request("/health").json["status"] == "ok"
    body = {name: value for name, value in VIM.items() if name not in ("model", "response_fields")} | {"n_cmpl": 3}
    answers = cluster.request("/infill", body).json
    assert [(each["content"], each["generation_settings"]["n_ctx"]) for each in answers] == [(ANSWER, 512)] * 3
    assert cluster.request("/infill", body | {"model": "google/gemini-2.5-flash"}).status == 404  # two are served


def test_tabby(cluster):
    for fields in ({"prompt": "x\n", "suffix": "y"}, {"prompt": MARKED, "suffix": None}):
        reply = cluster.post(**fields, stream=True, presence_penalty=0.0, temperature=0.1)
        assert reply.text == ANSWER and reply.events[-1]["choices"][0]["finish_reason"] == "stop"
    body = {
        "prompt": MARKED,
        "n_predict": 64,
        "stream": True,
        "temperature": 0.1,
        "seed": 2**63 + 5,
        "penalty_last_n": 0,
    }
    events = cluster.request("/completion", body).events
    assert "".join(event["content"] for event in events) == ANSWER
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]


def test_an_error_in_mid_stream_is_still_a_choice_with_a_finish_reason(cluster):
    for deadline_ms in (20, 40, 80, 160, 320, 640):  # until one passes after the first token
        reply = cluster.post(
            "x", model="chat", stream=True, max_tokens=2000, ignore_eos=True, temperature=1, deadline_ms=deadline_ms
        )
        if reply.status == 200:
            break
    last = reply.events[-1]
    [choice] = last["choices"]
    assert (choice["text"], choice["finish_reason"], choice["native_finish_reason"]) == ("", "length", "error")
    assert last["error"]["code"] == "deadline_exceeded" and openai.types.Completion.model_validate(last)
    assert reply.raw.endswith(b"data: [DONE]\n\n")


def test_minuet_and_twinny(cluster):
    assert cluster.post("x\n", suffix="y", model="code", stream=True).text == ANSWER
    assert cluster.post(MARKED, model=NAME, stream=True, temperature=0.2, max_tokens=512).text == ANSWER


def test_twinny_can_read_an_event_whose_text_holds_the_word_data(cluster):
    reply = cluster.post("metadata: data:", echo=True, stream=True, max_tokens=1)
    events = [json.loads(line.split("data:")[1]) for line in reply.raw.decode().splitlines() if "{" in line]
    assert events[0]["choices"][0]["text"].startswith("metadata: data:")


def test_a_laid_out_prompts_current_line_goes_last_and_is_healed(cluster):
    assert cluster.post(MARKED.replace("[\n", "[\n5 om")).text == "ega\n\t7"


def test_zed(cluster):
    body = cluster.post(MARKED, model="qwen2.5-coder", stop=[f"<stop{number}>" for number in range(32)]).json
    assert (body["object"], body["model"], type(body["created"]), type(body["id"])) == (
        "text_completion",
        NAME,
        int,
        str,
    )
    assert body["usage"]["total_tokens"] == body["usage"]["prompt_tokens"] + body["usage"]["completion_tokens"] > 0


def test_ollamas_name_for_a_model_is_taken_on_every_route(cluster):
    name = "qwen2.5-coder:1.5b-base-q4_K_M"
    assert cluster.post(MARKED, model=name).json["model"] == cluster.client.complete(MARKED, model=name).model == NAME
    assert cluster.request("/infill", VIM | {"model": name}).json["content"] == ANSWER
    assert cluster.request(f"/v1/models/{name}").json["id"] == NAME


def test_ollamas_clients_at_the_end_of_a_file_and_with_a_prompt_of_their_own(cluster):
    body = {"model": "qwen2.5-coder:1.5b", "stream": False, "options": {"top_k": -1, "num_predict": 30.0}}
    one_prompt = [
        {"prompt": "x = [\n", "suffix": "\n"},
        {"prompt": MARKED, "suffix": "unused", "raw": True},
        {"prompt": MARKED, "suffix": ""},
    ]
    replies = [cluster.request("/api/generate", body | fields).json for fields in one_prompt]
    assert len({reply["prompt_eval_count"] for reply in replies}) == 1
    replies.append(cluster.request("/api/generate", body | {"prompt": "x = [\n", "suffix": ""}).json)
    assert [reply["response"] for reply in replies] == [ANSWER] * 4


def test_zed_can_read_ollamas_list_of_models(cluster):
    listed = cluster.request("/api/tags").json["models"][0]
    details = listed["details"]
    assert (listed["name"], type(listed["size"]), len(listed["digest"])) == (NAME, int, 64)
    assert (details["format"], details["quantization_level"]) == ("safetensors", "F32")
    assert details["parameter_size"][0].isdigit() and details["families"] == [details["family"]] != [""]
    shown = cluster.request("/api/show", {"name": "qwen2.5-coder:1.5b"}).json
    facts = shown["model_info"]
    assert shown["details"] == details and facts[f"{facts['general.architecture']}.context_length"] == 512


def test_load_generators(cluster):
    usage = {"include_usage": True, "continuous_usage_stats": True}
    options = {"stop": None, "logprobs": None, "repetition_penalty": 1.0, "ignore_eos": True, "stream_options": usage}
    *chunks, last = cluster.post([40, 41, 42], model="chat", stream=True, max_tokens=30, **options).events
    assert chunks[0]["choices"][0]["text"] and all(chunk["usage"]["prompt_tokens"] == 3 for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 30)
    choices = cluster.post([MARKED, MARKED + "5"], n=2).json["choices"]
    assert [(choice["index"], choice["text"]) for choice in choices] == list(
        enumerate([ANSWER, ANSWER, ANSWER[1:], ANSWER[1:]])
    )


def test_echo_and_logit_bias(cluster, byte_tokenizer):
    bias = {str(byte_tokenizer.token_to_id("9")): 100}
    assert cluster.post("8", echo=True, max_tokens=2, logit_bias=bias).text == "899"


def test_a_prediction_is_drafted(cluster):
    accepted = cluster.counter("decode", "accepted_tokens")
    assert cluster.post("predicted\n", suffix="", prediction={"type": "content", "content": ANSWER}).text == ANSWER
    assert cluster.counter("decode", "accepted_tokens") > accepted


def test_a_chats_turns_reuse_its_kv(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused") as client:
        messages = [{"role": "user", "content": [{"type": "text", "text": tokenizing.source("bisect")[:300]}]}]
        first = client.chat.completions.create(
            model="chat", messages=messages, max_completion_tokens=8, logprobs=True, top_logprobs=2
        )
        chunks = list(client.chat.completions.create(model="chat", messages=messages, max_tokens=8, stream=True))
        messages += [
            {"role": "assistant", "content": first.choices[0].message.content},
            {"role": "user", "content": "More"},
        ]
        second = client.chat.completions.create(model="chat", messages=messages, max_tokens=1)
    assert (
        chunks[0].choices[0].delta.role == "assistant" and len(first.choices[0].logprobs.content[0].top_logprobs) == 2
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == first.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/v1/completions", {"prompt": "x", "model": "gpt-4"}, 404, NAME),
        ("/v1/completions", {"prompt": "x", "max_tokens": "many"}, 400, "max_tokens"),
        ("/v1/completions", {"prompt": "x", "priority": "urgent"}, 400, "priority"),
        ("/v1/completions", {"prompt": "x", "best_of": 3}, 400, "best_of"),
        ("/v1/completions", {"prompt": ["x", 3]}, 400, "prompt"),
        ("/v1/completions", {}, 400, "prompt"),
        ("/v1/completions", b"{", 400, "JSON"),
        ("/v1/completions", json.dumps({"prompt": "x" * (5 << 20)}).encode(), 413, "4194304"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "text"),
        ("/v2/anything", {}, 404, "/v1/completions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(cluster, path, body, status, named):
    reply = cluster.request(path, body)
    assert reply.status == status and named in reply.json["error"]["message"]


def test_grpc_health_and_reflection(cluster):
    with grpc.insecure_channel(cluster.address) as channel:
        assert (
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
            == health_pb2.HealthCheckResponse.SERVING
        )
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "foretype.v1.Completion" in database.get_services()
        assert database.FindFileContainingSymbol("foretype.v1.Completion").service[0].method[0].server_streaming
