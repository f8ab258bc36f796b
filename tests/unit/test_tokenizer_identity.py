"""Which tokenizer files count as the same tokenizer."""

import json
import shutil

import pytest
import tokenizers

from foretype.model.checkpoint import Checkpoint
from foretype.text.tokenizer_identity import canonical_fingerprint


def fingerprints_after(change, model, folder):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    spec = json.loads((folder / "tokenizer.json").read_text())
    change(spec)
    (folder / "tokenizer.json").write_text(json.dumps(spec, sort_keys=True, indent=1))
    assert Checkpoint(str(folder)).tokenizer_fingerprint != Checkpoint(str(model)).tokenizer_fingerprint
    return {canonical_fingerprint(Checkpoint(str(each))) for each in (model, folder)}


def template(single, special_tokens=()):
    return json.loads(tokenizers.processors.TemplateProcessing(single, special_tokens=special_tokens).__getstate__())


def test_a_tokenizer_that_is_only_written_otherwise_is_the_same(tiny, tmp_path):
    def rewrite(spec):
        spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
        spec["model"] |= {"continuing_subword_prefix": "", "end_of_word_suffix": ""}
        del spec["model"]["ignore_merges"]
        spec["post_processor"] = template("$A")
        spec["truncation"] = {"direction": "Right", "max_length": 9, "strategy": "LongestFirst", "stride": 0}

    assert len(fingerprints_after(rewrite, tiny, tmp_path)) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: spec["model"]["merges"].pop(),
        lambda spec: spec["added_tokens"][-1].update(content="<|other|>"),
        lambda spec: spec.update(pre_tokenizer={"type": "Digits", "individual_digits": True}),
        lambda spec: spec.update(normalizer={"type": "NFKD"}),
        lambda spec: spec.update(post_processor=template("<s> $A", [("<s>", 1)])),
    ],
)
def test_a_tokenizer_that_gives_other_tokens_is_not(tiny, tmp_path, change):
    assert len(fingerprints_after(change, tiny, tmp_path)) == 2
