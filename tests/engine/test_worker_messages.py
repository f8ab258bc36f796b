"""Real workers in this process, which are sent well-formed messages that no service would send."""

import asyncio
import itertools
import math
import random
from collections import defaultdict
from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from foretype.broker.cluster import Cluster
from foretype.protocol import messages
from foretype.protocol.messages import (
    Assignment,
    Cancel,
    Demand,
    Microbatch,
    Offer,
    Placed,
    Progress,
    Release,
    Share,
    Tokens,
)
from foretype.protocol.names import Role
from foretype.protocol.prompts import SentPrompts, for_scheduler, without_prompt
from foretype.protocol.request import Fit, Phrases, RankedList, SamplingParams, StopConditions
from foretype.startup.settings import WorkerSettings
from foretype.worker.worker import Worker
from foretype_decode.role import DecodeRole
from foretype_prefill.role import PrefillRole
from support.engines import generate, make_engine, make_request

PROMPT = list(range(3, 43))
INTEGERS = (-(2**63), -1, 0, 1, 3, 600, 2**31, 2**63 - 1, 2**64 - 1)
FLOATS = (-math.inf, -1.0, 0.0, 1e-300, 0.3, 1.0, 5.0, 1e300, math.inf, math.nan)
TOKENS = ([], [5], [5] * 20, [5] * 600, [-1], [10**6], [2**32 + 5], [0, 1, 2])

# For each field, values that are odd or at its edge.
ODD_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), FLOATS),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), FLOATS),
    **dict.fromkeys(("top_k", "seed", "penalty_window"), INTEGERS),
    "logit_bias": [((5, value), (5, 1.0)) for value in FLOATS],
    "reports_filtered": [True],
}
ODD_STOPPING = {
    **dict.fromkeys(("max_tokens", "room", "min_indent"), INTEGERS),
    "stops": [(b"",), (b"\xff",), (b"a", b"a")],
    "stop_tokens": [(-1,), (10**6,), (5,)],
    "fit": [
        *(Fit(value) for value in FLOATS),
        *(Fit(1e-9, syntax=name, opened_above="?") for name in ("", "python", "unknown")),
        Fit(1e-9, "\n\n(", ")\n", replaces_closers=True, closed_below="?"),
    ],
}
ODD_FIELDS = {
    **dict.fromkeys(("prompt", "stem", "generated", "draft"), TOKENS),
    **dict.fromkeys(("created", "deadline"), FLOATS),
    **{name: [True] for name in ("score_prompt", "suspect", "resumed", "repeat")},
    "tail": [b" ", b"\xff", b"ab", b"a" * 600],
    "generated_logprobs": [[value] for value in FLOATS],
    "logprobs": INTEGERS,
    "ranked": [*(RankedList(count) for count in INTEGERS), *(RankedList(2, value) for value in FLOATS)],
    "gateway": ["", "gateway@7"],
    "epoch": ["", "scheduler@7"],
    "traceparent": ["nonsense"],
}
ODDITIES = [(name, value) for name, values in (ODD_SAMPLING | ODD_STOPPING | ODD_FIELDS).items() for value in values]
ODD_TOGETHER = [
    [("logit_bias", ((5, 1.0),)), ("penalty_window", 64)],  # on a cached prompt, whose tokens no penalty has asked for
    [("tail", b"ab"), ("stem", [0, 1, 2]), ("room", 0)],
    [("ranked", RankedList(2)), ("generated", [5])],
    [("ranked", RankedList(2)), ("fit", Fit(0.3))],
    [("ranked", RankedList(2, blocked=("", "\n")))],
    [("ranked", RankedList(2, phrases=Phrases(given=((), (5,), (5,), (5, 6) * 300)))), ("tail", b"ab")],
    [("ranked", RankedList(2, phrases=Phrases(given=((5, -1), (2**40,)))))],
]


def odd_request(*oddities):
    request = make_request(PROMPT, sampling=SamplingParams(0.5), ending=StopConditions(4, room=20))
    for name, value in oddities:
        if name in ODD_SAMPLING:
            request.sampling = replace(request.sampling, **{name: value})
        elif name in ODD_STOPPING:
            request.ending = replace(request.ending, **{name: value})
        else:
            setattr(request, name, value)
    return request


class Workers:
    """A prefill and a decode worker. Messages are encoded as for Redis, and hand-offs are real."""

    def __init__(self, model, run_dir):
        settings = WorkerSettings(model=str(model), backend="cpu", run_dir=run_dir, max_context=512, cluster_secret="s")
        self.by_name, self.heard, self.offers = {}, [], []
        for kind, role in ((Role.PREFILL, PrefillRole), (Role.DECODE, DecodeRole)):
            worker = self.by_name[kind.value] = Worker(settings.model_copy(), kind, role)
            REGISTRY.unregister(worker.metrics)
            worker.member.links.send, worker.member.links[0].id = self.send, kind.value
        self.holds_offers = False

    def send(self, to, message):
        if isinstance(message, Offer) and self.holds_offers:
            self.offers.append(message)
        elif to in self.by_name:
            self.deliver(to, message)
        else:
            self.heard.append(message)

    def deliver(self, to, message):
        self.by_name[to].member.on_message(messages.decode(messages.encode(message)), 0)

    def assign(self, to, request):
        queued = for_scheduler(request)
        assignment = Assignment(without_prompt(queued), SentPrompts().edit_for(to, queued), "decode")
        self.deliver(to, Microbatch(request.epoch, [assignment]))

    def answers(self):
        tokens = defaultdict(list)
        for output in (each for message in self.heard if isinstance(message, Tokens) for each in message.outputs):
            tokens[output.attempt] += output.tokens
        return tokens

    def finished(self):
        return {attempt for message in self.heard if isinstance(message, Progress) for attempt in message.finished}

    async def until(self, condition):
        async with asyncio.timeout(60):  # only so that a broken test does not hang
            while not condition():
                for task in filter(asyncio.Task.done, self.loops):
                    task.result()
                await asyncio.sleep(0.001)

    @asynccontextmanager
    async def undisturbed(self, case=""):
        """An ordinary request beside it gets its answer, and afterwards the workers hold nothing."""
        self.heard.clear()
        ordinary = make_request(PROMPT, 4)
        self.assign("decode", ordinary)
        try:
            yield
            await self.until(
                lambda: all(each.is_idle() and not each.loop.wake.is_set() for each in self.by_name.values())
            )
        except Exception as error:
            error.add_note(case)
            raise
        assert self.answers()[ordinary.attempt] == self.expected, case
        assert not any(worker.model.engine.pool.in_use for worker in self.by_name.values()), case


@pytest.fixture
async def workers(tiny, tmp_path_factory):
    workers = Workers(tiny, tmp_path_factory.mktemp("run"))
    [workers.expected] = generate(make_engine(tiny), make_request(PROMPT, 4))
    workers.loops = [asyncio.create_task(worker.loop.run(worker.role)) for worker in workers.by_name.values()]
    with workers.by_name["prefill"].role.running():
        yield workers
        for task in workers.loops:
            task.cancel()


async def test_an_odd_request_is_answered_or_refused_and_its_scheduler_is_told(workers):
    draw = random.Random(0)
    cases = [[each] for each in ODDITIES] + [draw.sample(ODDITIES, 3) for _ in range(100)] + ODD_TOGETHER
    for oddities, to in itertools.product(cases, workers.by_name):
        request = odd_request(*oddities)
        async with workers.undisturbed(f"{to}: {str(oddities)[:200]}"):
            workers.assign(to, request)
        assert request.attempt in workers.finished()


async def test_an_odd_or_repeated_offer_still_gives_the_answer(workers):
    workers.holds_offers = True
    changes = [{"tokens": tokens} for tokens in (-1, 0, 1, len(PROMPT) + 1, 10**9)]
    for number, change in enumerate([*changes, {"addresses": []}, {"transfer": "unknown"}, {}]):
        request = make_request(PROMPT, 4, cache_salt=str(number))
        async with workers.undisturbed(str(change)):
            workers.assign("prefill", request)
            await workers.until(lambda: workers.offers)
            offer = workers.offers.pop()
            for to in ("prefill", "decode", "decode"):
                workers.deliver(to, replace(offer, **change))
            await workers.until(lambda request=request: request.attempt in workers.finished())
            workers.deliver("prefill", Release(offer.transfer))
        assert workers.answers()[request.attempt] == workers.expected, change


async def test_messages_for_others_or_of_the_wrong_shape_are_ignored(workers):
    strays = [Cancel("unknown"), Release("unknown"), Placed("a", "decode"), Progress(), Microbatch("epoch", [])]
    strays += [make_request(PROMPT), Demand("scheduler", 0, [], []), Demand("scheduler", 0, [0] * 3, [-1] * 3)]
    async with workers.undisturbed():
        for name, worker in workers.by_name.items():
            for message in [*strays, Demand("scheduler@3", 0, [0] * 3, [0] * 3)]:
                workers.deliver(name, message)
                worker.member.on_tick()
            for partition in (0, 3):
                worker.member.on_cluster(Cluster(partition=partition, alive=frozenset({"gateway"})))
    assert not any(isinstance(message, Share) for message in workers.heard)


async def test_a_failed_hand_off_is_forgotten_with_its_partition(workers):
    workers.holds_offers, decode = True, workers.by_name["decode"]
    workers.assign("prefill", make_request(PROMPT, 4))
    await workers.until(lambda: workers.offers)
    workers.deliver("decode", replace(workers.offers.pop(), transfer="unknown"))
    await workers.until(lambda: decode.status(0).handoff_problems)
    decode.member.on_disconnect(0)
    assert not decode.status(0).handoff_problems
