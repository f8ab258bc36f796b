"""A team's own phrases, blocked words and models, with the default model."""

import re

import pytest

from foretype.client import Client, ForetypeError
from support import checkpoints, tokenizing
from support.cluster import eventually, running_cluster
from support.programs import foretype

KEYS = """
[[tenant]]
name = "shop"
phrases = ["shop", "mail"]
models = ["smol"]
blocked = ["Paris"]
[[key]]
tenant = "shop"
secret = "shop-key"
[[key]]
tenant = "shop"
secret = "narrow-key"
phrases = ["Mail", "staff"]
models = ["*"]
blocked = ["London"]
[[key]]
tenant = "other"
secret = "other-key"
[[key]]
tenant = "other"
secret = "tiny-key"
models = ["tiny"]
"""
SHOP = "red shoes\t50\nred shirt\t40\nRed Shirt.\t2\nred wine\t9\nredwood table\n"
SHOP += "Café table\t3\ncafetière\t3\ndarn needle\n"
MAIL = "Thank you for your order.\nThank you for your patience.\nBest wishes,\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists")
    for name, text in {"keys": KEYS, "shop": SHOP, "mail": MAIL, "blocked": "darn\nkill me\n"}.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def cluster(folder, tiny):
    lists = f"shop={folder / 'shop'},mail={folder / 'mail'}"
    settings = {"api_keys": folder / "keys", "blocked": folder / "blocked", "phrases": lists}
    with running_cluster(start=False, model=f"smol={checkpoints.SMOL},tiny={tiny}", **settings) as cluster:
        for service in ("gateway", "scheduler"):
            cluster.stack.spawn(service)
        for service in ("prefill-worker", "decode-worker"):
            cluster.stack.spawn(service, model=f"smol={checkpoints.SMOL}")
        cluster.wait_until_ready()
        cluster.use_key("shop-key")
        yield cluster


def phrases(cluster, prompt, **options):
    """The prompt's last line as each choice would leave it."""
    choices = cluster.client.complete(prompt, **{"n": 5} | options).choices
    line = prompt.rpartition("\n")[2]
    return [line.removesuffix(each.replaces) + each.text for each in choices if each.probability]


def holds(word, text):
    return bool(re.search(rf"\b{word}\b", text, re.IGNORECASE))


@pytest.mark.parametrize("context", ["", tokenizing.source("textwrap")[2000:3000] + "\n"], ids=["direct", "handed off"])
def test_only_phrases_that_begin_with_what_was_typed_come(cluster, context):
    assert sorted(phrases(cluster, context + "red s", phrases="shop")) == ["red shirt", "red shoes"]
    assert len(phrases(cluster, context + "red", phrases="Shop")) == 4
    assert phrases(cluster, context + "red x", phrases="shop") == phrases(cluster, "dar", phrases="shop") == []


def test_a_choice_says_what_it_replaces_on_every_route(cluster):
    expected = {("Café table", "cafe"), ("tière", "")}
    fields = {"phrases": "shop", "n": 5, "max_tokens": 1}
    assert {(each.text, each.replaces) for each in cluster.client.complete("cafe", **fields).choices} == expected
    assert {(each["text"], each["replaces"]) for each in cluster.post("cafe", **fields).json["choices"]} == expected
    events = [each["choices"][0] for each in cluster.post("cafe", stream=True, **fields).events]
    assert {(text["text"], end["replaces"]) for text, end in zip(events[::2], events[1::2], strict=True)} == expected
    reply = cluster.request("/infill", {"input_prefix": "x\nCAFE T", "input_suffix": "\ny", "phrases": "shop"}).json
    assert (reply["content"], reply["replaces"]) == ("Café table", "CAFE T")
    printed = foretype("complete", "CAFE T", "--phrases", "shop", "--address", cluster.address, "--api-key", "shop-key")
    assert printed.stdout == "Café table\t1\treplaces CAFE T\n"


def test_the_context_ranks_the_phrases(cluster):
    def first(context):
        return cluster.client.complete(f"{context} thank", phrases="mail", typed="thank").text

    assert first("We have received your purchase of two shirts, and will ship it today.").endswith("order.")
    assert first("We are sorry for the long delay, and that you have had to wait.").endswith("patience.")


def test_a_short_list_may_come_with_the_request(cluster):
    choices = ["Blue cheese", "blue jeans", "green tea"]
    assert sorted(phrases(cluster, "blue", guided_choice=choices)) == choices[:2]
    assert phrases(cluster, "red", guided_choice=choices, ranked=True) == []
    assert cluster.post("6, 7, 8, 9, ", guided_choice=["1", "10", "100"], temperature=1).text == "10"
    assert cluster.post("The opposite of hot is", guided_choice=[" wet", " cold"]).text == " cold"


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"phrases": "shop", "typed": "b"}, "typed must be the end"),
        ({"typed": "a"}, "typed needs"),
        ({"phrases": "shop", "guided_choice": ["a"]}, "cannot be combined"),
        ({"phrases": "shop", "logprobs": 1}, "phrases cannot be combined with logprobs"),
        ({"guided_choice": ["a"] * 257}, "limit is 256"),
        ({"guided_choice": ["a", " "]}, "blank"),
        ({"bad_words": ["a"] * 1025}, "limit is 1024"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(cluster, fields, problem):
    reply = cluster.post("a", **fields)
    assert reply.status == 400 and problem in reply.json["error"]["message"]


def test_lists_are_kept_to_their_keys(cluster):
    def lists(key):
        return cluster.request("/v1/models", key=key).json["data"][0]["phrases"]

    assert [lists(key) for key in ("shop-key", "narrow-key", "other-key")] == [["mail", "shop"], ["mail"], []]
    asked = [("narrow-key", "mail"), ("narrow-key", "shop"), ("narrow-key", "staff"), ("other-key", "shop")]
    assert [cluster.post("t", key, phrases=name).status for key, name in asked] == [200, 403, 403, 403]
    everything = cluster.new_key("admin", phrases=["*"])
    assert "--phrases" in cluster.post("t", everything, phrases="staff").json["error"]["message"]


def test_other_models_are_neither_listed_nor_served(cluster):
    for key, names in {"shop-key": ["smol"], "narrow-key": ["smol"], "other-key": ["smol", "tiny"]}.items():
        assert [each["id"] for each in cluster.request("/v1/models", key=key).json["data"]] == names
        assert len(cluster.request("/api/tags", key=key).json["models"]) == len(names)
    refusals = [
        cluster.post("a", "tiny-key", model="smol"),
        cluster.post("a", "tiny-key", model="SMOL:latest"),
        cluster.request("/v1/models/smol", key="tiny-key"),
        cluster.request("/api/show", {"model": "smol"}, "tiny-key"),
        cluster.request("/health?model=smol", key="tiny-key"),
    ]
    assert all(each.status == 404 and each.raw.count(b"choose from: tiny") == 1 for each in refusals)
    assert cluster.request("/props?model=smol", key="tiny-key").json["model_alias"] == "tiny"
    for path in ("/health", "/health?model=x"):
        assert b"tiny" not in cluster.request(path).raw + cluster.request(path, headers={"A": "b"}).raw
    assert cluster.post("a", "other-key", model="smol").status == 200
    eventually(lambda: 'foretype_tokens_total{kind="prompt",model="smol"}' in cluster.all_metrics())
    public = cluster.request("/metrics", headers={"A": "b"}).raw
    assert b"smol" not in public and b"foretype_build_info{" in public
    with Client(cluster.address, "tiny-key") as client:
        assert [each.name for each in client.models()] == ["tiny"]
        with pytest.raises(ForetypeError, match="not served here"):
            client.count_tokens("a", model="smol")


CAPITALS = "The capital of Spain is Madrid. The capital of France is"


@pytest.mark.parametrize("options", [{}, {"workspace": True}, {"answer_within_ms": 600_000}, {"logprobs": 0}])
def test_an_answer_ends_before_a_blocked_word(cluster, options):
    with Client(cluster.address, "other-key") as other:
        free = other.complete(CAPITALS, max_tokens=12, **options)
        assert free.text.startswith(" Paris. The capital")
        for _ in range(2):  # the second is typed through
            cut = other.complete(CAPITALS, max_tokens=12, bad_words=["CAPITAL"], **options)
            assert (cut.text, cut.finish_reason, cut.token_ids) == (" Paris. The", "stop", free.token_ids[:3])
            eventually(lambda cut=cut: cluster.logged(request_id=cut.request_id, cut="blocked_word"))
        assert other.complete(CAPITALS, max_tokens=12, bad_words=["cap", "aris"], **options).text == free.text
    for prompt in (CAPITALS, CAPITALS + " Pa"):
        empty = cluster.client.complete(prompt, max_tokens=12, **options)
        assert empty.text == ""
        eventually(lambda empty=empty: cluster.logged(request_id=empty.request_id, empty="blocked_word"))
        assert cluster.post(prompt, max_tokens=12, stream=True, **options).text == ""


def test_an_answer_that_is_cut_to_a_blocked_word_loses_it(cluster):
    assert cluster.post(CAPITALS, "other-key", stop="is", max_tokens=4).text == " Par"
    assert cluster.post(CAPITALS, "other-key", stop="is", max_tokens=4, bad_words=["par"]).text == ""


def test_no_sampled_answer_holds_a_blocked_word(cluster):
    def texts(**options):
        fields = {"n": 16, "temperature": 1, "max_tokens": 6} | options
        answers = (cluster.client.complete("She looked at t", seed=16 * seed, **fields) for seed in range(6))
        return ["t" + choice.text for answer in answers for choice in answer.choices]

    free, kept = texts(), texts(bad_words=["the"])
    assert sum(holds("the", text) for text in free) > 48 and not any(holds("the", text) for text in kept)
    assert all(one == other for one, other in zip(free, kept, strict=True) if not holds("the", one))
    assert any("the" in text for text in kept)


def test_the_next_best_entry_takes_a_blocked_ones_place(cluster):
    fields = {"n": 5, "ranked": True, "stop": "\n", "max_tokens": 1}
    whole = phrases(cluster, "how to m", **fields)
    word = whole[0].split()[2]
    rest = phrases(cluster, "how to m", bad_words=[f"to {word}"], **fields)
    assert len(rest) == 5 and not any(holds(word, text) for text in rest)
    assert rest[0] == next(text for text in whole if not holds(word, text))
    entries = phrases(cluster, "how to kill m", **fields)
    assert len(entries) == 5 and not any(holds("kill me", text) for text in entries)


def test_changed_files_are_taken_up_and_bad_ones_are_not(cluster, folder):
    (folder / "shop").write_text(SHOP + "zip hoodie\nzinc bucket\n")
    eventually(lambda: len(phrases(cluster, "zi", phrases="shop")) == 2)
    (folder / "blocked").write_text("darn\nkill me\nbucket\n")
    eventually(lambda: phrases(cluster, "zi", phrases="shop") == ["zip hoodie"])

    (folder / "shop").write_text("zebra rug\t1\nzither\tmany\n")
    (folder / "blocked").write_text("one, two\n")
    eventually(lambda: all(each.phrases_problems for each in cluster.statuses("decode")))
    eventually(lambda: all(each.blocked_problem for each in cluster.statuses("gateway")))
    status = " ".join(cluster.command("status").stdout.split())
    assert "earlier version of the phrases shop: line 2 of" in status and "earlier blocked words: line 1 of" in status
    assert phrases(cluster, "z", phrases="shop") == ["zip hoodie"]

    (folder / "shop").write_text(SHOP)
    eventually(lambda: not phrases(cluster, "z", phrases="shop"))
    eventually(lambda: not any(each.phrases_problems for each in cluster.statuses("decode")))
