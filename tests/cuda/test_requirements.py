"""What a worker says about a driver or a card that it cannot use. Both are stand-ins here."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from foretype.protocol.errors import StartupError
from foretype.startup import gpus


@pytest.fixture
def machine(monkeypatch):
    """One card, and a torch built for CUDA 13.0."""
    machine = SimpleNamespace(driver=13000, card=SimpleNamespace(name="A100", major=8, minor=0))

    def get_version(pointer):
        pointer._obj.value = machine.driver
        return 0

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "_DRIVERS", [Path(__file__)])
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuDriverGetVersion=get_version))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: machine.card)
    return machine


@pytest.mark.parametrize(("driver", "built_for"), [(13000, "13.0"), (12020, "12.8"), (13010, "12.6")])
def test_a_driver_of_the_same_major_version_or_a_later_one_will_do(machine, monkeypatch, driver, built_for):
    machine.driver = driver
    monkeypatch.setattr(torch.version, "cuda", built_for)
    assert gpus.count_gpus() == 1
    gpus.require_usable_gpu(0)


@pytest.mark.parametrize("check", [gpus.count_gpus, lambda: gpus.require_usable_gpu(0)])
def test_an_old_driver_is_refused(machine, check):
    machine.driver = 12040
    with pytest.raises(StartupError, match=r"only CUDA 12\.4, and torch was built for 13\.0"):
        check()


def test_an_old_driver_does_not_matter_when_the_cards_are_hidden(machine, monkeypatch):
    machine.driver = 12040
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.count_gpus() == 0


def test_a_card_before_ampere_is_refused(machine):
    machine.card = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    with pytest.raises(StartupError, match=r"Tesla T4\) has compute capability 7\.5"):
        gpus.require_usable_gpu(0)


def test_torchs_own_refusal_becomes_one_line():
    with pytest.raises(StartupError, match=r"^CUDA cannot start on GPU 99: [^\n]+\Z"):
        gpus.require_usable_gpu(99)
