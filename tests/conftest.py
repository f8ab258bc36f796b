import gc
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from foretype.startup.network import reserved_port
from support import tokenizing

FAST_TESTS = Path(__file__).resolve().parent / "fast"
# `make test-fast` does not install these. Python refuses to import a name that is None in sys.modules.
WORKER_PACKAGES = dict.fromkeys(["torch", "transformers", "safetensors", "numba"])

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile(
    "long", max_examples=20_000, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    if all(Path(argument).resolve().is_relative_to(FAST_TESTS) for argument in config.args):
        sys.modules.update(WORKER_PACKAGES)
        return
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)  # its idle threads would spin on the cores that the workers need


def pytest_collection_modifyitems(items):
    # While one test process compiles the CPU kernels, the other has work that does not wait for them.
    items.sort(key=lambda item: item.path.name != "test_kernels.py")


def pytest_collection_finish():
    gc.freeze()  # a scan of torch and transformers stalls the test, and for longer on a busy machine


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(request):
    """Settings from the developer's shell must not reach the tests, nor generated weights their cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FORETYPE_")]:
            patch.delenv(name)
        patch.setenv("FORETYPE_CACHE_DIR", str(request.config.cache.mkdir("foretype")))
        yield


@pytest.fixture(autouse=True)
def no_worker_packages_in_fast_tests(request):
    """In a run with other tests, they are loaded already. This hides them from an import inside a function."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.resolve().is_relative_to(FAST_TESTS):
            for name in WORKER_PACKAGES:
                patch.setitem(sys.modules, name, None)
        yield


@pytest.fixture
def reserve_port():
    """Each call gives a port that only this test's servers will listen on."""
    with ExitStack() as ports:
        yield lambda: ports.enter_context(reserved_port())


@pytest.fixture(scope="session")
def byte_tokenizer():
    return tokenizing.byte_level_tokenizer(tokenizing.QWEN_MARKERS)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, byte_tokenizer):
    """A random Qwen2 with FIM markers and a chat template. Each token depends on the whole prompt."""
    import torch

    from support import checkpoints

    model = checkpoints.build_model("qwen2", byte_tokenizer, max_position_embeddings=4096)
    return checkpoints.save(tmp_path_factory.mktemp("tiny"), model, byte_tokenizer, torch.bfloat16)


@pytest.fixture(scope="session")
def opinionated(tmp_path_factory, byte_tokenizer):
    """Like `tiny`, but about as sure of its next token as a real model is."""
    from support import checkpoints

    model = checkpoints.build_model("qwen2", byte_tokenizer, tie_word_embeddings=False)
    model.lm_head.weight.data.mul_(4)
    return checkpoints.save(tmp_path_factory.mktemp("opinionated"), model, byte_tokenizer)
