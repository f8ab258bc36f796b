"""Clusters whose steps are slow enough to be disturbed, and streams that know their undisturbed answers."""

import itertools
import random
from contextlib import contextmanager

from foretype.protocol.request import SamplingParams
from support.cluster import eventually, running_cluster
from support.doctored_worker import POISON, wrapper
from support.engines import generate, make_request

_seeds = itertools.count()


@contextmanager
def slow_cluster(tiny, decode=2, prefill=1, schedulers=1, mode="slow", **settings):
    with running_cluster(
        own_redis=True, start=False, model=f"tiny={tiny}", speculate=False, **{"lease_s": 2} | settings
    ) as cluster:
        for service in ["gateway"] + ["scheduler"] * schedulers:
            cluster.stack.spawn(service)
        for service in ["prefill-worker"] * prefill + ["decode-worker"] * decode:
            cluster.stack.spawn(service, wrapper(mode))
        cluster.wait_until_ready()
        yield cluster


class Stream:
    """A seeded request in progress, which knows what an undisturbed run gives."""

    def __init__(self, client, engine, prompt_tokens=150, max_tokens=60, **options):
        for seed in _seeds:
            prompt = random.Random(seed).choices(range(3, 690), k=prompt_tokens)
            [self._expected] = generate(
                engine, make_request(prompt, max_tokens, sampling=SamplingParams(1.0, seed=seed))
            )
            if POISON not in self._expected:
                break
        self._stream = client.stream(
            prompt, max_tokens=max_tokens, temperature=1.0, seed=seed, ignore_eos=True, **options
        )
        self._tokens = []

    def read(self, count):
        while len(self._tokens) < count:
            self._tokens += next(self._stream).token_ids
        return self

    def assert_undisturbed(self):
        assert self._tokens + [token for response in self._stream for token in response.token_ids] == self._expected


def busy(cluster, role):
    return cluster.child(
        eventually(lambda: next((status for status in cluster.statuses(role) if status.running), None))
    )


def leader(cluster):
    view = eventually(lambda: (view := cluster.stack.snapshot().cluster).leader and view)
    return cluster.child(view.members[view.leader])
