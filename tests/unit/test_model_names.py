"""The names by which clients ask for a model. Every route, and gRPC, asks the catalog."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foretype.protocol.errors import Fault, RequestError
from foretype.startup.settings import GatewaySettings
from foretype_gateway.models.catalog import Catalog
from foretype_gateway.models.model_names import ModelName, closest

QWEN = "Qwen/Qwen2.5-Coder-7B"


def meant(asked, *served):
    return closest(ModelName.parse(asked), [(ModelName.parse(name), name) for name in served])


SAME = {
    QWEN: [
        "qwen2.5-coder",
        "qwen2.5",
        "qwen2.5-coder:latest",
        "qwen2.5-coder:7b",
        "Qwen2.5-Coder-7B",
        "qwen2.5-coder:7b-base-q4_K_M",
        "qwen2.5-coder:7b-base-fp16",
        "registry.ollama.ai/library/qwen2.5-coder:7b",
        "hf.co/Qwen/Qwen2.5-Coder-7B",
        "hf.co/ggml-org/Qwen2.5-Coder-7B-Q8_0-GGUF",
    ],
    "./smollm2-135m.gguf": ["smollm2:135m", "smollm2-135m.gguf", "HuggingFaceTB/SmolLM2-135M", "smollm2"],
    "/models/starcoder2-3b.Q4_K_M.gguf": ["starcoder2:3b", "starcoder2:3b-q8_0", "hf.co/a/starcoder2-3b-GGUF:Q4_K_M"],
    "codellama/CodeLlama-7b-hf": ["codellama:7b-code", "codellama:code", "codellama:7b-code-q4_0", "codellama-7b"],
    "codellama/CodeLlama-13b-Python-hf": ["codellama:13b-python"],
    "ibm-granite/granite-3b-code-base-2k": ["granite-code:3b", "granite-code:3b-base-q4_0", "granite-code"],
    "ibm-granite/granite-3.3-2b-base": ["granite3.3:2b"],
    "ibm-granite/granite-4.0-micro-base": ["granite4:micro"],
    "google/codegemma-2b": ["codegemma:2b-code", "codegemma:2b"],
    "google/codegemma-7b-it": ["codegemma:7b-instruct"],
    "deepseek-ai/deepseek-coder-6.7b-base": ["deepseek-coder:6.7b-base", "deepseek-coder:6.7b", "deepseek-coder:base"],
    "mistralai/Codestral-22B-v0.1": ["codestral", "codestral:22b", "codestral:22b-v0.1-q4_K_M", "codestral-latest"],
    "bigcode/starcoderbase-1b": ["starcoder:1b", "starcoderbase"],
    "meta-llama/Llama-3.2-1B": ["llama3.2:1b", "llama3.2:1b-text-q8_0"],
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": ["qwen3-coder:30b", "qwen3-coder:30b-a3b-q4_K_M"],
    "JetBrains/Mellum-4b-base": ["JetBrains/Mellum-4b-base:latest", "mellum:4b"],
    "owner/Name-GGUF:Q8_0": ["hf.co/owner/Name-GGUF:Q8_0", "huggingface.co/owner/name-gguf:q8_0", "owner/Name-GGUF"],
    "owner/Other-GGUF/other-iq4_xs.gguf": ["hf.co/owner/Other-GGUF:IQ4_XS", "hf.co/owner/Other-GGUF:other-iq4_xs.gguf"],
}


@pytest.mark.parametrize(("asked", "served"), [(asked, name) for name, each in SAME.items() for asked in each])
def test_other_ways_to_write_a_name_find_it_among_many(asked, served):
    assert meant(asked, *SAME) == [served]


@pytest.mark.parametrize(
    ("asked", "served"),
    [
        ("qwen2.5-coder:1.5b", QWEN),
        ("qwen2.5:7b", QWEN),
        ("qwen2.5-coder:7b", "Qwen/Qwen2.5-7B"),
        ("qwen2.5-coder:7b-instruct", QWEN),
        ("qwen2.5-coder:7b-base", f"{QWEN}-Instruct"),
        (QWEN, f"{QWEN}-Instruct"),
        (QWEN, f"{QWEN}-AWQ"),
        (QWEN, "someone/Qwen2.5-Coder-7B"),
        ("starcoder:3b", "bigcode/starcoder2-3b"),
        ("starcoder2:3b", "bigcode/starcoderbase-3b"),
        ("codellama:7b-code", "codellama/CodeLlama-7b-Instruct-hf"),
        ("codellama:7b-code", "codellama/CodeLlama-7b-Python-hf"),
        ("codellama:7b-python", "codellama/CodeLlama-7b-hf"),
        ("granite-code:8b", "ibm-granite/granite-3.3-8b-base"),
        ("hf.co/owner/Name-GGUF:Q8_0", "owner/Name-GGUF:Q4_K_M"),
        ("hf.co/owner/Name-GGUF:Q4_K_M", "owner/Name-GGUF:UD-Q4_K_M"),
        ("hf.co/other/Name-GGUF:Q8_0", "owner/Name-GGUF:Q8_0"),
        ("owner/gpt2", "owner/gpt2-medium"),
        ("./a/m.gguf", "./b/m.gguf"),
        *((nothing, QWEN) for nothing in (":", "/", ":7b", "base", "latest", "Qwen/")),
    ],
)
def test_a_name_never_finds_a_model_that_differs_from_it(asked, served):
    assert meant(asked, served) == []


@pytest.mark.parametrize(
    ("asked", "right", "wrong"),
    [
        ("qwen2.5-coder:7b-base-q4_K_M", "qwen2.5-coder:7b-base", "qwen2.5-coder:7b"),
        ("qwen2.5-coder:7b-q4_K_M", "qwen2.5-coder:7b", "qwen2.5-coder:7b-base"),
        ("qwen2.5-coder:7b", QWEN, f"{QWEN}-Instruct"),
        ("qwen2.5-coder:7b-instruct-q8_0", f"{QWEN}-Instruct", QWEN),
        ("smollm2:135m-q8_0", "./smollm2-135m-q8_0.gguf", "./smollm2-135m-q4_0.gguf"),
        ("hf.co/Qwen/Qwen2.5-Coder-7B-GGUF", f"{QWEN}-GGUF:Q8_0", QWEN),
        ("hf.co/Qwen/Qwen2.5-Coder-7B", QWEN, "./qwen2.5-coder-7b.gguf"),
    ],
)
def test_of_two_that_fit_the_closer_is_meant(asked, right, wrong):
    assert meant(asked, right, wrong) == meant(asked, wrong, right) == [right]


@given(st.lists(st.sampled_from([*"-_:/. ", "hf.co", "gguf", "7b", "q8_0", "base", "code", "x"])).map("".join))
def test_any_name_is_only_matched_with_a_family_that_it_names(asked):
    assert meant(asked, QWEN, "x-7b") in ([], ["x-7b"] if "x" in asked else [])


@pytest.fixture(scope="module")
def catalog(tiny):
    names = ["qwen2.5-coder:7b", "qwen2.5-coder:7b-base", "qwen2.5-coder:3b"]
    models = ",".join(f"{name}={tiny}" for name in names)
    return Catalog(GatewaySettings(model=models, alias="fast:1b=qwen2.5-coder:3b,code"))


def test_a_name_as_sent_comes_first_and_aliases_take_tags(catalog):
    assert [catalog.resolve(name) for name in catalog.models] == list(catalog.models)
    assert catalog.resolve("Qwen2.5-Coder:7B-Base") == "qwen2.5-coder:7b-base"
    assert catalog.resolve("fast:1b-base-q4_0") == "qwen2.5-coder:3b"
    assert catalog.resolve("code:latest") == "qwen2.5-coder:7b"


def test_a_refusal_says_why(catalog, monkeypatch):
    monkeypatch.setattr(catalog, "served_by_workers", {"qwen2.5-coder:3b-base"})
    for asked, fault, cause in (
        ("qwen2.5-coder", Fault.UNKNOWN_MODEL, "any of several"),
        ("qwen2.5-coder:3b-base", Fault.UNKNOWN_MODEL, "has workers"),
        ("fast", Fault.UNKNOWN_MODEL, "not served"),
        ("x" * 1025, Fault.INVALID, "length of model"),
    ):
        with pytest.raises(RequestError, match=cause) as error:
            catalog.resolve(asked)
        assert error.value.fault is fault


def test_a_hint_means_the_only_model_unless_it_names_another_that_has_workers(tiny):
    catalog = Catalog(GatewaySettings(model=f"only={tiny}"))
    catalog.served_by_workers = {"only", "other"}
    assert catalog.resolve("google/gemini-2.5-flash", is_a_hint=True) == "only"
    with pytest.raises(RequestError, match="has workers"):
        catalog.resolve("other", is_a_hint=True)
