"""The HTTP API at its edges: other sites' pages, pasted URLs, broken bodies, scoring, and llama-server's routes."""

import gzip
import json
import shutil
import signal
import socket
import threading
from http.client import HTTPConnection, HTTPResponse
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from foretype.client import Client
from support import checkpoints, tokenizing
from support.cluster import HEALTHY, Reply, eventually, running_cluster
from support.engines import make_engine, make_request, outputs_of
from support.programs import needs

ANSWER = " alpha\n索 beta"
ROUTES = ["/v1/completions", "/v1/chat/completions", "/completion", "/infill", "/tokenize", "/detokenize"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The port of another web site, which is allowed as localhost and not as 127.0.0.1."""
    folder = tmp_path_factory.mktemp("site")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *args: SimpleHTTPRequestHandler(*args, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, byte_tokenizer, tiny, site):
    script = byte_tokenizer.encode(f"3{ANSWER}<|endoftext|>").ids
    parrot = checkpoints.save_parrot(tmp_path_factory.mktemp("parrot"), byte_tokenizer, [script])
    origins = f"HTTPS://Editor.example:443/app/, https://*.team.example, localhost:{site}"
    with running_cluster(
        model=f"parrot={parrot},tiny={tiny},idle={tiny}", allow_origins=origins, start=False
    ) as cluster:
        cluster.stack.spawn("gateway"), cluster.stack.spawn("scheduler")
        cluster.stack.spawn("decode-worker", model=f"parrot={parrot}")
        for service in ("prefill-worker", "decode-worker"):
            cluster.stack.spawn(service, model=f"tiny={tiny}")
        cluster.wait_until_ready()
        yield cluster


def send(cluster, method, path, body=None, **headers):
    connection = HTTPConnection("127.0.0.1", cluster.settings.http_port)
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request(method, path, data, {name.replace("_", "-"): value for name, value in headers.items()})
    reply = Reply(connection.getresponse())
    connection.close()
    return reply


def log_lines(cluster):
    return [json.loads(line) for line in cluster.log().splitlines()]


@pytest.mark.parametrize(
    "origin", ["https://evil.example", "null", "https://editor.example.evil.example", "http://127.0.0.1:1"]
)
def test_another_sites_page_is_refused_on_every_route(cluster, origin):
    for method, path in [*(("POST", path) for path in ROUTES), ("OPTIONS", "/infill"), ("GET", "/v1/models")]:
        reply = send(cluster, method, path, {"prompt": "3"}, Origin=origin, Content_Type="text/plain")
        assert reply.status == 403 and "--allow-origins" in reply.json["error"]["message"]
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_a_site_that_points_its_own_name_here_is_refused(cluster):
    for host, status in (("rebound.example:8000", 403), ("localhost:8000", 200), ("[::1]:8000", 200)):
        assert (
            send(cluster, "POST", "/completion", {"prompt": "3"}, Host=host, Origin=f"http://{host}").status == status
        )


@pytest.mark.parametrize("origin", ["https://editor.example", "https://a.team.example"])
def test_an_allowed_origin_can_read_answers_and_errors(cluster, origin):
    preflight = send(cluster, "OPTIONS", "/infill", Origin=origin, Access_Control_Request_Headers="authorization,x-a")
    assert preflight.status == 204 and preflight.headers["Access-Control-Allow-Headers"] == "authorization, x-a"
    for body in ({"prompt": "3"}, {"prompt": "3", "stream": True}, {}):
        assert (
            send(cluster, "POST", "/v1/completions", body, Origin=origin).headers["Access-Control-Allow-Origin"]
            == origin
        )


@needs("chromium")
def test_a_real_browser(cluster, site):
    from playwright.sync_api import sync_playwright

    call = """([url, options]) => fetch(url, {method: "POST", body: '{"prompt": "3"}', ...options})
        .then(reply => reply.type == "opaque" ? "sent" : reply.json()).catch(() => "blocked")"""
    url, keyed = (
        f"{cluster.url}/completion",
        {"headers": {"Authorization": "Bearer x", "Content-Type": "application/json"}},
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"http://localhost:{site}/")
        assert page.evaluate(call, [url, keyed])["content"] == ANSWER
        served = cluster.metric("foretype_requests_total")
        page.goto(f"http://127.0.0.1:{site}/")
        assert page.evaluate(call, [url, keyed]) == "blocked"
        page.evaluate(call, [url, {"mode": "no-cors"}])
        assert cluster.metric("foretype_requests_total") == served


@pytest.mark.parametrize(
    ("path", "field"),
    [
        *(
            (path, "choices")
            for path in ("//v1/completions", "/v1//completions/", "/v1/v1/completions", "/v1completions")
        ),
        *(
            (path, "choices")
            for path in ("/v1/completions/completions", "/v1/completions/v1/completions", "/V1%20/completions")
        ),
        *(
            (path, "content")
            for path in ("/completions", "//completion", "/v1/completion", "/v1/infill", "/infill/infill")
        ),
        *((path, "tokens") for path in ("/v1/tokenize", "//tokenize/")),
    ],
)
def test_base_urls_as_people_paste_them(cluster, path, field):
    assert field in send(cluster, "POST", path, {"prompt": "3", "max_tokens": 1}).json


def test_other_routes_under_pasted_urls(cluster):
    for path in ("/models", "//v1/models/", "/v1/completions/models", "/v1/v1/models"):
        assert len(send(cluster, "GET", path).json["data"]) == 3
    assert send(cluster, "GET", "/v1/v1/models/tiny/").json["id"] == "tiny"
    assert [send(cluster, "GET", path).status for path in ("/metrics", "/v1/metrics", "//metrics")] == [200, 404, 404]
    assert [send(cluster, "GET", path).status for path in ("/v1/health", "/v2/health", "/infill")] == [200, 404, 405]
    body = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}
    assert send(cluster, "POST", "/chat/completions", body).json["object"] == "chat.completion"


def test_addresses_as_people_type_them_and_no_proxy_for_loopback(cluster, monkeypatch, reserve_port):
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{reserve_port()}")
    for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    for form in ("127.0.0.1:{}", "localhost:{}", " http://127.0.0.1:{}/", "grpc://LOCALHOST:{}", "dns:///127.0.0.1:{}"):
        with Client(form.format(cluster.settings.grpc_port)) as client:
            assert client.complete("3").text == ANSWER


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Encoding: gzip\r\nContent-Length: 12\r\n\r\nconfidential",
        b"Content-Encoding: br\r\nContent-Length: 12\r\n\r\nconfidential",
        b"Transfer-Encoding: chunked\r\n\r\nconfidential\r\n",
        b"Content-Length: confidential\r\n\r\n",
        b"Authorization: " + b"confidential" * 1000 + b"\r\n\r\n",
    ],
    ids=["gzip", "brotli", "chunks", "length", "header"],
)
def test_a_request_that_cannot_be_decoded_gets_json_and_one_log_line(cluster, rest):
    before = len(log_lines(cluster))
    with socket.create_connection(("127.0.0.1", cluster.settings.http_port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n" + rest)
        (response := HTTPResponse(connection)).begin()
        reply = Reply(response)
    assert (reply.status, reply.json["error"]["code"]) == (400, "invalid_request")
    cluster.assert_clean()
    assert len(log_lines(cluster)) == before + 1 and "confidential" not in cluster.log()


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": [""] * 2000, "context_files": [{}] * 2000}, "prompts times n is 2000"),
        ({"prompt": "3", "context_files": [{}] * 2000}, "context files is 2000"),
        ({"prompt": "3", "unknown": [[]] * 1_000_000}, "too many arrays"),
        ({"prompt": "3", "unknown": [""] * 1_000_000}, "too many arrays"),
        ({"prompt": "3", "unknown": [0] * 1_000_000}, "number of values"),
        ({"prompt": "🌶" * 300_000}, "far more tokens"),
        ({"prompt": "3", "response_format": {"type": "json_object"}}, "response_format"),
    ],
    ids=range(7),
)
def test_too_much_of_anything_is_refused_by_name(cluster, body, named):
    reply = cluster.request("/v1/completions", body)
    assert reply.status == 400 and named in reply.json["error"]["message"]


def test_brackets_and_quotes_in_text_are_not_items(cluster):
    body = gzip.compress(json.dumps({"prompt": "3", "unknown": '[{\\",' * 200_000 + "\\"}).encode())
    assert send(cluster, "POST", "/v1/completions", body, Content_Encoding="gzip").text == ANSWER


def joined_logprobs(reply):
    choices = [body["choices"][0] for body in (reply.events if reply.raw.startswith(b"data:") else [reply.json])]
    return {name: [value for each in choices for value in each["logprobs"][name]] for name in choices[0]["logprobs"]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"echo": True}, {"stop": "eta"}, {"stop": "索 betX"}, {"echo": True, "max_tokens": 0}]
)
@pytest.mark.parametrize("prompt", ["3", "\ufeffa 🌶\r\n\r\nb\r\n3", "x\r\n3 al"])
def test_each_offset_points_into_the_text_that_the_client_has(cluster, prompt, options, stream):
    reply = cluster.post(prompt, logprobs=1, stream=stream, **{"max_tokens": 12} | options)
    logprobs, text = joined_logprobs(reply), reply.text
    assert text and "".join(logprobs["tokens"]) == text and (text.startswith(prompt) or "echo" not in options)
    assert all(
        text.startswith(token, at) for token, at in zip(logprobs["tokens"], logprobs["text_offset"], strict=True)
    )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompts_are_scored_as_evaluation_harnesses_ask(cluster, tiny, byte_tokenizer, max_tokens):
    text = tokenizing.source("bisect")[:700]
    tokens = byte_tokenizer.encode(text).ids
    [output] = outputs_of(make_engine(tiny), make_request(tokens, 0, logprobs=1, score_prompt=True))
    values = [each.value for each in output.prompt_logprobs]
    best_values = [each.alternatives[0][1] for each in output.prompt_logprobs]
    reply = cluster.post([text, tokens], model="tiny", echo=True, logprobs=2, max_tokens=max_tokens, ignore_eos=True)
    for choice in reply.json["choices"]:
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert first is None and len(scores) == len(tokens) - 1 + max_tokens and choice["text"].startswith(text)
        np.testing.assert_allclose(scores[: len(tokens) - 1], values, atol=1e-5)
        likeliest = [max(each.values()) for each in choice["logprobs"]["top_logprobs"][1 : len(tokens)]]
        assert np.isclose(likeliest, best_values, atol=1e-5).mean() > 0.9  # parts of characters may share a key


def test_top_logprobs_hold_the_sampled_token(cluster):
    logprobs = joined_logprobs(cluster.post("x", model="tiny", logprobs=1, temperature=5, seed=1, max_tokens=20))
    columns = (logprobs[name] for name in ("tokens", "token_logprobs", "top_logprobs"))
    assert all(top[token] == value for token, value, top in zip(*columns, strict=True))
    assert any(len(top) == 2 for top in logprobs["top_logprobs"])


def test_typed_through_and_echoed_answers_end_in_an_event_without_text(cluster):
    cluster.post("typed 3")
    for options in ({}, {"echo": True, "max_tokens": 0}):
        *events, last = [each["choices"][0] for each in cluster.post("typed 3 al", stream=True, **options).events]
        assert (
            events and not any(each["finish_reason"] for each in events) and last["finish_reason"] and not last["text"]
        )
    *events, last = cluster.request("/completion", {"prompt": "typed 3 al", "stream": True}).events
    assert events and (last["content"], last["stop"]) == ("", True)


def test_the_log_tells_computed_cached_typed_through_and_cancelled_apart(cluster):
    def fates(request_id):
        line = eventually(
            lambda: next((each for each in log_lines(cluster) if each.get("request_id") == request_id), None)
        )
        return [line[f"{name}_tokens"] for name in ("prompt", "computed", "cached", "typed_through", "cancelled")]

    prompt = list(range(200, 240))
    asked = [cluster.client.complete(each, model="tiny", max_tokens=2) for each in (prompt, [*prompt, 1, 1], prompt)]
    assert [fates(each.request_id) for each in asked] == [[40, 40, 0, 0, 0], [42, 2, 40, 0, 0], [40, 0, 0, 40, 0]]
    [scheduler] = cluster.stack.children("scheduler")
    scheduler.signal(signal.SIGSTOP)
    try:
        with cluster.open_socket(prompt=[7] * 33):
            eventually(lambda: cluster.statuses("gateway")[0].running)
        line = eventually(
            lambda: next((each for each in log_lines(cluster) if each.get("cancelled_tokens") == 33), None)
        )
    finally:
        scheduler.signal(signal.SIGCONT)
    assert line["outcome"] == "cancelled" and fates(line["request_id"]) == [0, 0, 0, 0, 33]


def test_a_superseded_answer_has_one_of_openais_finish_reasons(cluster):
    endless = {"model": "tiny", "session": "s", "max_tokens": 2000, "n": 8, "ignore_eos": True, "temperature": 1}
    with cluster.open_socket(prompt="x", **endless) as connection:
        eventually(lambda: any(status.running for status in cluster.statuses("decode")))
        cluster.post("y", model="tiny", session="s", max_tokens=1)
        (response := HTTPResponse(connection)).begin()
        choice = openai.types.Completion.model_validate(Reply(response).json).choices[0]
    assert (choice.finish_reason, choice.native_finish_reason) == ("length", "cancelled")


def test_health_names_the_models_that_have_no_worker(cluster):
    assert cluster.request("/health").json == HEALTHY | {"unserved": {"idle": "no decode worker serves idle"}}
    assert [cluster.request(f"/health?model={name}").status for name in ("tiny", "idle", "other")] == [200, 503, 404]
    with grpc.insecure_channel(cluster.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        statuses = [check(health_pb2.HealthCheckRequest(service=f"model/{name}")).status for name in ("tiny", "idle")]
    assert statuses == [health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING]


def llama(cluster, **body):
    return cluster.request("/completion", {"prompt": "3"} | body).json


def test_llama_servers_probabilities(cluster):
    whole = llama(cluster, n_probs=3, return_tokens=True, n_predict=3)
    assert [each["id"] for each in whole["completion_probabilities"]] == whole["tokens"]
    assert all(each["top_logprobs"][0]["logprob"] == each["logprob"] for each in whole["completion_probabilities"])
    options = {"model": "tiny", "n_probs": 9, "post_sampling_probs": True, "temperature": 1, "top_k": 4, "n_predict": 3}
    for each in llama(cluster, **options, token_healing=False)["completion_probabilities"]:
        assert len(each["top_probs"]) == 4 and sum(other["prob"] for other in each["top_probs"]) == pytest.approx(1)


def test_llama_servers_fields_are_honoured(cluster, byte_tokenizer):
    [alpha], [three] = (byte_tokenizer.encode(text).ids for text in (" alpha", "3"))
    for bias in ([[alpha, False]], [[" alpha", -100]], {" alpha": -100}, {str(alpha): -1000}):
        assert not llama(cluster, logit_bias=bias, n_predict=1)["content"].startswith(" alpha")
    for prompt in ({"prompt_string": "3"}, [5, "x", three], [5, "3"], [[5, "3"]]):
        assert llama(cluster, prompt=prompt)["content"] == ANSWER
    stopped = llama(cluster, stop=["索 b"], temperature=-1)
    assert (stopped["stopping_word"], stopped["has_new_line"], stopped["prompt"]) == ("索 b", True, "3")

    def answer(**fields):
        return llama(cluster, model="tiny", prompt=list(range(100, 400)), n_predict=20, **fields)["content"]

    plain, penalized = answer(), answer(repeat_penalty=3)
    assert (
        answer(repeat_penalty=3, repeat_last_n=0) == answer(repeat_penalty=3, samplers=["top_k"]) == plain != penalized
    )
    assert answer(repeat_penalty=3, repeat_last_n=2) != penalized


@pytest.mark.parametrize("path", ["/v1/completions", "/completion", "/api/generate"])
def test_a_constraint_is_refused_by_name_and_taken_when_it_is_off(cluster, path):
    off, on = (cluster.request(path, {"prompt": "3", "grammar": each}) for each in ("", 'root ::= "a"'))
    assert (off.status, on.status) == (200, 400) and b"alpha" in off.raw and b"grammar" in on.raw


def test_llama_servers_other_routes(cluster, byte_tokenizer):
    text = "索 alpha<|im_end|>"
    tokens = cluster.request("/tokenize", {"content": text}).json["tokens"]
    assert tokens == byte_tokenizer.encode(text).ids
    as_vllm = cluster.request("/tokenize", {"prompt": text, "model": "tiny"}).json
    assert as_vllm == {"tokens": tokens, "count": len(tokens), "max_model_len": 4096}
    assert cluster.request("/detokenize", {"tokens": tokens}).json == {"content": text}
    literal = cluster.request("/tokenize", {"content": text, "parse_special": False, "with_pieces": True}).json[
        "tokens"
    ]
    assert len(literal) > len(tokens) and [literal[0]["piece"], literal[3]["piece"]] == [[0xE7], " alpha"]
    assert cluster.request("/detokenize", {"tokens": [10**6]}).status == 400
    props = cluster.request("/props?model=tiny").json
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (4096, 32)
    assert cluster.request("/infill", {"input_extra": [{"filename": "a.py"}]}).status == 400
