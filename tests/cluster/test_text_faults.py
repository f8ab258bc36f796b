"""Inputs that broke other servers, over gRPC and HTTP alike. The models here recite known text."""

import grpc
import pytest

from foretype.client import ForetypeError
from foretype.v1 import completion_pb2 as pb
from support import checkpoints, tokenizing
from support.cluster import running_cluster

CONTEXT = 512


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, byte_tokenizer):
    def ids(*texts):
        return [byte_tokenizer.encode(text).ids for text in texts]

    scripts = ids(
        "1索🌶2<|endoftext|>", "3 alpha beta gamma delta<|im_end|>4<|endoftext|>", "<|fim_middle|>5 omega<|file_sep|>6"
    )
    parrot = checkpoints.save_parrot(tmp_path_factory.mktemp("parrot"), byte_tokenizer, scripts)
    pieces = tokenizing.sentencepiece_tokenizer()
    spaced = [pieces.token_to_id(piece) for piece in ("<0x0A>", "▁a", "▁", ",", "▁b", "</s>")]
    llama = checkpoints.save_parrot(tmp_path_factory.mktemp("llama"), pieces, [spaced])
    with running_cluster(model=f"parrot={parrot},llama={llama}", type_through_mb=0, disaggregation="always") as cluster:
        yield cluster


class Refusal(Exception):
    pass


@pytest.fixture(params=["grpc", "http"])
def ask(request, cluster):
    """Returns (chunks, finish reason, usage), and checks that the chunks join to the unstreamed text."""

    def over_grpc(prompt, **options):
        try:
            responses = list(cluster.client.stream(prompt, **options))
        except ForetypeError as error:
            assert error.code is grpc.StatusCode.INVALID_ARGUMENT
            raise Refusal(str(error)) from None
        reason = pb.FinishReason.Name(responses[-1].finish_reason).rpartition("_")[2].lower()
        return (
            [each.text for each in responses],
            reason,
            (responses[-1].usage.prompt_tokens, responses[-1].usage.completion_tokens),
        )

    def over_http(prompt, **options):
        whole, streamed = cluster.post(prompt, **options), cluster.post(prompt, stream=True, **options)
        if whole.status != 200:
            assert whole.status == streamed.status == 400
            raise Refusal(whole.json["error"]["message"])
        assert streamed.text == whole.text
        chunks, usage = [event["choices"][0]["text"] for event in streamed.events], whole.json["usage"]
        return chunks, whole.json["choices"][0]["finish_reason"], (usage["prompt_tokens"], usage["completion_tokens"])

    return over_grpc if request.param == "grpc" else over_http


def test_characters_that_span_tokens(ask):
    texts = ["".join(ask("1", max_tokens=count)[0]) for count in range(1, 10)]
    assert texts == ["", "", "索", "索", "索", "索", "索🌶", "索🌶2", "索🌶2"]


def test_whitespace_is_byte_exact_with_sentencepiece(ask):
    assert "".join(ask("def f():\n", model="llama", token_healing=False)[0]) == " a , b"
    assert "".join(ask("def f():\n a", model="llama")[0]) == " , b"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("ta gam", " alpha be"),
        ("lph", " a"),
        ("a b", " alph"),
        ("beta gamma deltX", " alpha beta gamma delta"),
        ("ltaX", " alpha beta gamma delta"),
    ],
)
def test_stops_across_tokens(ask, stop, expected):
    chunks, reason, _ = ask("3", stop=[stop])
    assert ("".join(chunks), reason) == (expected, "stop")


def test_many_stops_and_a_control_token_among_them(ask):
    decoys = [f"decoy {number}" for number in range(13)]
    assert "".join(ask("3", stop=[*decoys, "<|im_end|>"], ignore_eos=True)[0]) == " alpha beta gamma delta"
    for position in (0, 6, 13):
        assert "".join(ask("3", stop=[*decoys[:position], "gamma", *decoys[position:]])[0]) == " alpha beta "


def test_infill_ends_at_the_familys_control_tokens_and_shows_none(ask):
    for chunks, reason, _ in (ask("x\n", suffix="y"), ask("<|fim_prefix|>x\n<|fim_suffix|>y<|fim_middle|>")):
        assert ("".join(chunks), reason) == ("5 omega", "stop")


def test_a_marker_stays_text_when_there_is_a_suffix(ask):
    assert ask("<|fim_middle|>", max_tokens=1)[2][0] == 1
    chunks, _, (prompt_tokens, _) = ask("<|fim_middle|>", suffix="", max_tokens=2, token_healing=False)
    assert prompt_tokens > 3 + 5 and "".join(chunks) != "5 omega"


def test_continues_files_and_a_mentioned_control_token_on_every_route(ask, cluster):
    files, prefix = "<|repo_name|>r\n<|file_sep|>a.py\nA\n<|file_sep|>b.py", 'EOS = "<|endoftext|>"\n'
    sent = f"{files}<|system_separator_istruction_repository_level|>{prefix}"
    meant = f"{files}\n<|fim_prefix|>{prefix}<|fim_suffix|>y<|fim_middle|>"
    prompt_tokens = ask(prefix, suffix="y")[2][0] + ask(f"{files}\n", max_tokens=1)[2][0]
    assert ask(sent, suffix="y")[2][0] == ask(meant)[2][0] == prompt_tokens
    for fields in ({"prompt": sent, "suffix": "y"}, {"prompt": meant, "raw": True}):
        reply = cluster.request("/api/generate", {"model": "parrot", "stream": False, **fields}).json
        assert (reply["response"], reply["prompt_eval_count"]) == ("5 omega", prompt_tokens)


def test_the_edge_of_the_context(ask, byte_tokenizer):
    for as_prompt in (lambda length: "3" * length, lambda length: [byte_tokenizer.token_to_id("3")] * length):
        chunks, reason, usage = ask(as_prompt(CONTEXT - 1), max_tokens=50, token_healing=False)
        assert ("".join(chunks), reason, usage) == (" alpha", "length", (CONTEXT - 1, 1))
        for length in (CONTEXT, CONTEXT + 1):
            with pytest.raises(Refusal, match=f"{length} tokens.*{CONTEXT}"):
                ask(as_prompt(length))
    assert ask("3" * (CONTEXT - 3) + "\n3", max_tokens=50)[2] == (CONTEXT - 1, 1)


def test_long_infill_input_is_trimmed_and_served(ask):
    chunks, _, (prompt_tokens, _) = ask("3\n" * 5000, suffix="3\n" * 5000)
    assert "".join(chunks) == "5 omega" and CONTEXT // 2 < prompt_tokens < CONTEXT


def test_nothing_to_continue(ask, cluster):
    assert ask("", max_tokens=2, ignore_eos=True)[2] == (1, 2)
    assert cluster.post([""], max_tokens=2).status == 200
    for empty in ([], [[]]):
        assert "nothing to continue" in cluster.post(empty).json["error"]["message"]


def test_half_an_emoji_is_replaced(ask, cluster):
    options = {"max_tokens": 3, "ignore_eos": True}
    expected = ask("x\ufffd", **options)
    assert ask("x\ud83d", **options)[2] == expected[2]
    raw = pb.CompleteRequest(prompt="x???", **options).SerializeToString().replace(b"???", b"\xed\xa0\xbd")
    with grpc.insecure_channel(cluster.address) as channel:
        *_, last = channel.unary_stream("/foretype.v1.Completion/Complete", None, pb.CompleteResponse.FromString)(raw)
    assert last.usage.prompt_tokens == expected[2][0]


BAD_NUMBERS = [
    *(
        (name, value)
        for name in ("temperature", "top_p", "min_p", "repetition_penalty")
        for value in (float("nan"), float("inf"), -0.5)
    ),
    *((name, -1) for name in ("n", "logprobs", "deadline_ms")),
    *((name, -3) for name in ("max_tokens", "top_k")),  # over HTTP, -1 turns these off
    ("presence_penalty", float("nan")),
    ("frequency_penalty", float("-inf")),
    ("top_p", 1.5),
    ("n", 0),
    ("n", 17),
]


def test_bad_numbers_are_refused_by_name_and_the_batch_is_untouched(ask, cluster):
    options = {"max_tokens": 500, "ignore_eos": True, "temperature": 2.0, "seed": 1}
    expected = cluster.client.complete("3", **options).text
    running = cluster.client.stream("3", **options)
    first = next(running)
    for name, value in BAD_NUMBERS:
        with pytest.raises(Refusal, match=f"^{name} must be"):
            ask("3", **{name: value})
    for token in (-1, 10**6):
        with pytest.raises(Refusal, match=f"token id.*{token}"):
            ask([5, token])
    assert first.text + "".join(each.text for each in running) == expected


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"stop": list("ab" * 33)}, 64),
        ({"stop": ["a" * 257]}, 256),
        ({"session": "a" * 257}, 256),
        ({"suffix": "a" * 10**6}, 10**6),
    ],
)
def test_sizes_past_their_limits_are_refused(ask, options, limit):
    with pytest.raises(Refusal, match=f"limit is {limit}"):
        ask("3", **options)


def test_one_rule_for_each_limit(ask, cluster):
    for options in ({"deadline_ms": 3_600_001}, {"repetition_penalty": 0.009}, {"stop": [""] * 65}):
        with pytest.raises(Refusal):
            ask("3", **options)
    for options in ({"deadline_ms": 3_600_000}, {"deadline_ms": 0}, {"repetition_penalty": 0.01}):
        assert ask("3", max_tokens=1, **options)[2][1] == 1
    with grpc.insecure_channel(cluster.address) as channel:
        call = channel.unary_stream("/foretype.v1.Completion/Complete", pb.CompleteRequest.SerializeToString)
        assert list(call(pb.CompleteRequest(prompt="3"), timeout=7200))
        with pytest.raises(grpc.RpcError, match="deadline_ms must be"):
            list(call(pb.CompleteRequest(prompt="3", deadline_ms=3_600_001), timeout=60))
        with pytest.raises(grpc.RpcError, match="context files is 100000"):
            list(call(pb.CompleteRequest(context_files=[pb.ContextFile()] * 100_000)))


@pytest.mark.parametrize("options", [{"max_tokens": 1}, {"stop": ["pha"]}, {}])
def test_the_finish_comes_without_text(ask, options):
    *chunks, last = ask("3", **options)[0]
    assert all(chunks) and chunks and last == ""
