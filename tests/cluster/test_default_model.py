"""The default model through four services, on default settings."""

import asyncio
import subprocess

import openai
import pytest

from support import checkpoints
from support.cluster import running_cluster
from support.programs import needs


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as cluster:
        yield cluster


async def test_a_seeded_answer_is_the_same_alone_and_among_seven_others(cluster):
    options = {
        "max_tokens": 16,
        "temperature": 0.9,
        "seed": 7,
        "logprobs": 0,
    }  # logprobs, so the gateway cannot replay it
    async with cluster.async_client() as client:
        others = (client.complete(f"class Shape{number}:\n", max_tokens=24, temperature=1.0) for number in range(7))
        *_, crowded = await asyncio.gather(*others, client.complete("def parse(", **options))
        alone = await client.complete("def parse(", **options)
    assert (alone.text, alone.logprobs) == (crowded.text, crowded.logprobs)


def test_a_prompt_that_ends_in_mid_word(cluster):
    assert cluster.client.complete("Five, Four, Thre", max_tokens=4).text.startswith("e, Two")
    assert cluster.post("Five, Four, Thre", max_tokens=4).text.startswith("e, Two")
    assert cluster.post("Five, Four, Thre", max_tokens=4, token_healing=False).text.startswith("epenny")


@pytest.mark.parametrize("prompt", ["cheap flights", "used cars", "len(names", "return results"])
def test_a_finished_word_goes_on_as_it_would_without_healing(cluster, prompt):
    expected = cluster.post(prompt, max_tokens=4, token_healing=False).text
    assert cluster.post(prompt, max_tokens=4).text == cluster.client.complete(prompt, max_tokens=4).text == expected
    assert cluster.post("import numpy as n", max_tokens=1).text == "p"


@pytest.mark.parametrize(
    "before", ["def f(path):\n    with open(path) as file:\n        return file.read()\n", "x = 1"]
)
@pytest.mark.parametrize("indentation", [" " * 8, " " * 12, " " * 17, " " * 40, " " * 100, "\t\t"], ids=len)
def test_healing_does_not_run_away_on_indentation(cluster, before, indentation):
    answer = cluster.post(before + indentation, stop="\n", max_tokens=12).text
    assert len(answer) - len(answer.lstrip()) <= (24 if before == "x = 1" else 8)  # there it aligns a comment


def test_a_repeated_question_draws_anew(cluster):
    for first in ({}, {"temperature": 1}):
        typed = cluster.post("Once upon a", max_tokens=1, **first).text
        answers = {cluster.post("Once upon a" + typed, temperature=1, max_tokens=12).text for _ in range(6)}
        assert len(answers) > 3


def test_line_endings_and_a_bom_change_only_the_line_endings(cluster):
    file = "import os\nimport sys\n\n\ndef main():\n    pa"
    options = {"max_tokens": 30, "logprobs": 0}
    expected = cluster.client.complete(file, **options).text
    assert "\n" in expected
    for ask in (cluster.client.complete, cluster.post):
        assert ask("\ufeff" + file, **options).text == expected
        assert ask(file.replace("\n", "\r\n"), **options).text == expected.replace("\n", "\r\n")
        for stop in ("\n", "\r\n"):
            assert ask(file.replace("\n", "\r\n"), stop=[stop], **options).text == expected.partition("\n")[0]


@pytest.mark.parametrize("temperature", [0, 0.2])
def test_typing_a_suggestion_needs_no_forward_pass_and_does_not_flicker(cluster, temperature):
    file = f"# {temperature}\nimport argparse\n\nparser = argparse.Arg"
    options = {"stop": ["\n"], "max_tokens": 24, "temperature": temperature, "top_p": 0.9, "top_k": 40}
    suggestion = cluster.post(file, **options).text
    assert suggestion.startswith("umentParser(")
    steps = cluster.counter("decode", "steps")
    for typed in range(1, len("umentParser")):
        assert cluster.post(file + suggestion[:typed], **options).text == suggestion[typed:]
    assert cluster.counter("decode", "steps") == steps


def test_a_model_without_fim_tokens_uses_the_prefix_and_says_so_once(cluster):
    expected = cluster.post("def add(a, b):\n    ret", max_tokens=5).text
    for suffix in ("\n", "\nprint(1)"):
        assert cluster.post("def add(a, b):\n    ret", suffix=suffix, max_tokens=5).text == expected
    assert cluster.log().count("no fill-in-the-middle tokens") == 1


def test_the_openai_package(cluster):
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused") as client:
        assert [model.id for model in client.models.list()] == [checkpoints.SMOL]
        ask = {"model": "smollm2", "prompt": "for i in ra", "max_tokens": 5, "logprobs": 2}
        whole = client.completions.create(**ask)
        *chunks, usage = client.completions.create(**ask, stream=True, stream_options={"include_usage": True})
        assert (
            "".join(chunk.choices[0].text for chunk in chunks)
            == whole.choices[0].text
            == "".join(whole.choices[0].logprobs.tokens)
        )
        assert whole.choices[0].text.startswith("nge(") and usage.usage.completion_tokens == 5
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(model="smollm2", messages=[{"role": "user", "content": "Hi"}])


@needs("grpcurl")
def test_grpcurl(cluster):
    command = ["grpcurl", "-plaintext", "-d", '{"prompt": "Five, Four, Thre", "max_tokens": 1}', cluster.address]
    assert '"text": "e"' in subprocess.check_output([*command, "foretype.v1.Completion/Complete"], text=True)
