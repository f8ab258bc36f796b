"""Which model each entry of --adapter belongs to."""

import pytest

from foretype.model.spec import parse_models
from foretype.protocol.errors import StartupError


@pytest.mark.parametrize(
    ("models", "adapters", "expected"),
    [
        ("o/base", "", [""]),
        ("o/base", "o/lora@v2", ["o/lora@v2"]),
        ("o/base", "./runs/lr=3", ["./runs/lr=3"]),
        ("a=o/base,b=o/base,c=o/base", "c=runs/lr=3, a=/x", ["/x", "", "runs/lr=3"]),
        ("/m/a,/m/b", "/m/b=/x", ["", "/x"]),
        ("a=o/old,a=o/new", "/x", ["/x", "/x"]),
    ],
)
def test_each_model_gets_its_own(models, adapters, expected):
    assert [spec.adapter for spec in parse_models(models, adapters)] == expected


@pytest.mark.parametrize(
    ("models", "adapters", "words"),
    [
        ("a=o/base", "b=/x", "b=/x names no model of --model; those are: a"),
        ("a=o/base,b=o/base", "/x", "must start with NAME= for one of these models: a, b"),
        ("a=o/base", "/x,a=/y", "gives a two adapters"),
        ("a=o/base", "a=", "lacks a folder or a hub name"),
    ],
)
def test_a_doubtful_entry_is_refused(models, adapters, words):
    with pytest.raises(StartupError, match=words):
        parse_models(models, adapters)
