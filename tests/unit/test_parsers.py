"""Fuzzes the request parsers: any input is refused cleanly, or becomes an attempt that a worker can run."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foretype.model.spec import ModelSpec
from foretype.protocol import messages
from foretype.protocol.errors import RequestError
from foretype.v1 import completion_pb2 as pb
from foretype_gateway.http.llama import LlamaCompletion, LlamaInfill
from foretype_gateway.http.ollama import Generate
from foretype_gateway.http.openai import ChatCompletions, Completions
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.prompt.sampling import sampling_params
from foretype_gateway.prompt.tokenizing import tokenize
from foretype_gateway.rpc.translate import parse_request
from foretype_gateway.validation import validate
from support.engines import generate, make_engine, make_request
from support.prompts import admitted

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
many = settings(max_examples=max(settings().max_examples, 400))

awkward = st.sampled_from(
    [
        "\r",
        "\n",
        "\r\n",
        "\ud83d",
        "\udc00",
        "\ufeff",
        "\ufdd0",
        "\0",
        "<|fim_middle|>",
        "<|im_end|>",
        "a",
        " ",
        "🌶",
        "7",
    ]
)
texts = st.lists(awkward, max_size=6).map("".join) | st.sampled_from(["batch", "user", "text", "9" * 5000])
numbers = (
    st.integers(-2, 5) | st.floats(0, 1) | st.floats() | st.sampled_from([2**31, 2**63, 2**64, 10**400, 1e-46, 700])
)
nested = st.sampled_from(
    ["role", "content", "text", "type", "filename", "include_usage", "top_k", "prefix", "5", "-1", "²"]
)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda each: st.lists(each, max_size=3) | st.dictionaries(nested, each, max_size=3),
    max_leaves=5,
)
FIELDS = """prompt suffix stop seed n max_tokens temperature top_p top_k min_p logprobs top_logprobs logit_bias echo
best_of presence_penalty frequency_penalty repetition_penalty repeat_penalty prediction priority deadline_ms session
stream_options token_healing context_files path messages max_completion_tokens input_prefix input_suffix input_extra
n_predict n_cmpl n_indent t_max_predict_ms response_fields n_probs post_sampling_probs repeat_last_n samplers
mirostat json_schema response_format options num_predict raw system lora typical_p structured_outputs language
add_special_tokens min_tokens segments""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def serve(tiny):
    model, engine = ServedModel(ModelSpec("tiny", str(tiny), None), "auto"), make_engine(tiny)

    def serve(parse):
        try:
            request = parse()
            validate(request, len(model.vocabulary.pieces))
            sampling = sampling_params(request.sampling, model, 0.5)
            max_tokens = min(3, request.ending.max_tokens or 0)
            tokenized = tokenize(model, request.inputs[0], admitted(model, request), max_tokens, 512)
        except RequestError as error:
            assert 0 < len(str(error).encode()) < 400
            return "refused"
        fields = {
            "tail": tokenized.tail,
            "stem": tokenized.stem,
            "score_prompt": request.scores_prompt,
            "draft": tokenized.draft,
            "ending": tokenized.ending,
            "logprobs": request.logprobs,
        }
        attempt = make_request(tokenized.prompt.tokens, sampling=sampling, session=request.session, **fields)
        generate(engine, messages.decode(messages.encode(attempt)))
        return "served"

    return serve


@pytest.mark.parametrize("adapter", [Completions, ChatCompletions, LlamaCompletion, LlamaInfill, Generate])
def test_json_bodies(serve, adapter):
    outcomes = Counter()

    @many
    @given(texts, st.dictionaries(st.sampled_from(FIELDS), numbers | texts | values, max_size=3))
    def check(text, fields):
        body = {"prompt": text, "messages": [{"role": "user", "content": text}], "max_tokens": 3} | fields
        outcomes[serve(lambda: adapter(json.dumps(body).encode()).request())] += 1

    check()
    assert min(outcomes["served"], outcomes["refused"]) > 40


@pytest.mark.parametrize(
    "body", [b"[" * 100_000, b'{"seed":' + b"9" * 10_000 + b"}", b"\xff\xfe{\0}\0", b"", b"null"], ids=range(5)
)
def test_bodies_that_strain_a_json_parser(serve, body):
    assert serve(lambda: Completions(body).request()) == "refused"


def test_protobuf_messages(serve):
    files = [pb.ContextFile(path="a", text="b")]
    options = {
        "max_tokens": 3,
        "temperature": 0.5,
        "top_p": 0.5,
        "top_k": 3,
        "seed": 1,
        "n": 1,
        "logprobs": 1,
        "priority": 2,
    }
    valid = [
        pb.CompleteRequest(prompt="x = 1", stop=["a"], context_files=files, **options),
        pb.CompleteRequest(token_ids=[1, 2, 300], **options),
    ]
    outcomes = Counter()

    @many
    @given(st.sampled_from(valid), st.lists(st.tuples(st.integers(0, 70), st.binary(max_size=2)), max_size=3))
    def check(message, edits):
        data = bytearray(message.SerializeToString())
        for position, replacement in edits:
            data[position : position + len(replacement)] = replacement
        outcomes[serve(lambda: parse_request(bytes(data)))] += 1

    check()
    assert min(outcomes["served"], outcomes["refused"]) > 40
