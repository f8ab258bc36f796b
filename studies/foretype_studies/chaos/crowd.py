"""Very many open streams, through a change of scheduler and through a worker's death."""

import asyncio
import random
import signal
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from foretype.bench.runner import console
from foretype.client import AsyncClient, ForetypeError, Options
from foretype.protocol.names import Role
from foretype.stack.processes import Child
from foretype.stack.stack import Stack
from foretype.startup.settings import SchedulerSettings
from foretype_studies.chaos.faults import leader_of
from foretype_studies.private_stack import key_of, private_stack

_QUESTIONS = 16
_ANSWER_TOKENS = 24
_HUNG_S = 600.0
_LEAST_BATCH = 32
_SPARE_SLOTS = 16  # in each batch
_TOP_UPS = 8

Question = tuple[list[int], Options, list[int]]  # a prompt, and the tokens of its undisturbed answer


def run_crowd(model: str, streams: int, seed: int) -> dict[str, Any]:
    """On a cluster of its own, with the default queue, and two batches that hold the rest of the streams."""
    beyond_queue = streams - SchedulerSettings.model_fields["max_queue"].default
    batch = max(beyond_queue // 2 + _SPARE_SLOTS, _LEAST_BATCH)
    settings: dict[str, Any] = {"max_running": batch, "kv_cache_tokens": 64 * batch, "max_open_requests": 2 * streams}
    # A longer lease, as taking in the crowd keeps a small machine's gateway busy for a while.
    settings |= {"type_through_mb": 0, "backend": "cpu", "lease_s": 5, "recovery_s": 60, "max_queue_wait_s": _HUNG_S}
    with private_stack(model=model, **settings) as stack:
        for service in ("gateway", "scheduler", "scheduler", "decode-worker", "decode-worker"):
            stack.spawn(service)
        stack.wait_until_joined()
        return asyncio.run(_disturb(stack, streams, random.Random(seed)))


async def _disturb(stack: Stack, streams: int, chance: random.Random) -> dict[str, Any]:
    async def a_decode_worker() -> Child:
        return stack.children("decode-worker")[0]

    async with AsyncClient(f"127.0.0.1:{stack.settings.grpc_port}", key_of(0)) as client:
        questions: list[Question] = []
        for number in range(_QUESTIONS):
            prompt = [chance.randrange(100, 500) for _ in range(3)]
            options = Options(max_tokens=_ANSWER_TOKENS, ignore_eos=True, temperature=1, seed=number)
            answer = await client.complete(prompt, **options)
            questions.append((prompt, options, answer.token_ids))
        crowd = [questions[number % _QUESTIONS] for number in range(streams)]
        return {
            "kill the scheduler": await _through_a_death(stack, client, crowd, lambda: leader_of(stack)),
            "kill a decode-worker": await _through_a_death(stack, client, crowd, a_decode_worker),
        }


async def _through_a_death(
    stack: Stack, client: AsyncClient, crowd: list[Question], find_victim: Callable[[], Awaitable[Child]]
) -> dict[str, int]:
    """Streams that end while the others are being opened are replaced, a few times over, to keep the crowd whole."""
    victim = await find_victim()
    answers: list[asyncio.Task[str]] = []
    for _ in range(_TOP_UPS):
        missing = len(crowd) - sum(not answer.done() for answer in answers)
        if not missing:
            break
        answers += [asyncio.create_task(_ask(client, question)) for question in crowd[:missing]]
        while await _admitted(stack) < sum(not answer.done() for answer in answers):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    victim.signal(signal.SIGKILL)
    shed = {answer for answer in answers if answer.done() and answer.result() == "refused_after_admission"}
    still_open = sum(not answer.done() for answer in answers)
    outcomes = Counter(["shed" if answer in shed else await answer for answer in answers])
    await asyncio.to_thread(victim.process.wait)
    await asyncio.to_thread(victim.start)
    await asyncio.to_thread(stack.wait_until_joined)
    return {"open_at_the_death": still_open, **outcomes}


async def _admitted(stack: Stack) -> int:
    statuses = (await asyncio.to_thread(stack.snapshot)).cluster.members.values()
    return sum(status.open_requests for status in statuses if status.role is not Role.GATEWAY)


async def _ask(client: AsyncClient, question: Question) -> str:
    prompt, options, expected = question
    try:
        async with asyncio.timeout(_HUNG_S):
            answer = await client.complete(prompt, **options)
        return "exact" if answer.token_ids == expected else "wrong"
    except TimeoutError:
        return "hung"
    except ForetypeError as error:
        if error.code is grpc.StatusCode.RESOURCE_EXHAUSTED:
            return "refused_after_admission"
        console.print(f"A stream failed with {error.code.name}: {error}")
        return "failed"
