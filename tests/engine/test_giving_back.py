"""Memory that a pool no longer needs goes back to the system, after which it reads as zeros."""

import mmap

import pytest

from foretype.kv.memory import HostMemory
from support.engines import generate, make_engine, make_request, step


@pytest.mark.parametrize("shareable", [False, True])
def test_whole_pages_go_and_neighbours_keep_every_byte(shareable):
    page = mmap.PAGESIZE
    memory = HostMemory(6, page * 3 // 2, shareable)
    memory.buffer[:] = b"\1" * len(memory.buffer)
    memory.give_back([0, 2, 3, 5])
    assert [set(memory.read(block)) for block in range(7)] == [{0, 1}, {1}, {0}, {0}, {1}, {0, 1}, {1}]


def test_an_idle_engine_takes_one_step_to_give_its_memory_back(tiny):
    engine, request = make_engine(tiny), make_request(range(3, 200))
    answers = generate(engine, request)
    for now in (10, 20, 30):
        assert any(engine.runner.memory.read(3))
        engine.give_back(now, idle_s=5, kept_blocks=0)
    assert step(engine) and not any(engine.runner.memory.buffer[:])
    assert engine.plan({}) is None
    assert generate(engine, request) == answers
