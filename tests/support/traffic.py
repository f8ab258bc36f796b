"""Steady traffic over gRPC and HTTP, from clients that send nothing again and know the undisturbed answers."""

import http.client
import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from foretype.v1 import completion_pb2 as pb
from foretype.v1.completion_pb2_grpc import CompletionStub
from support.cluster import eventually
from support.engines import generate, make_engine, make_request

_PROTOCOLS = ("grpc", "http") * 2
_MOST_REQUESTS = 20_000  # of each client, should a test fail to stop it


def known_answers(model):
    """Prompts with their answers. Half are long enough for a prefill worker."""
    prompts = [random.Random(seed).choices(range(3, 690), k=(20, 200)[seed % 2]) for seed in range(300)]
    return list(zip(prompts, generate(make_engine(model), *(make_request(each, 60) for each in prompts)), strict=True))


class Traffic:
    def __init__(self, address, url, answers):
        self._address, self._host = address, url.removeprefix("http://")
        self._answers = answers
        self._turns = itertools.count(random.randrange(len(answers)))
        self.is_over = threading.Event()
        self.exact = [0] * len(_PROTOCOLS)  # by client
        self.wrong, self.errors = [], []

    def wait_for_answers(self, count=5):
        """Until each client has had that many more."""
        before = list(self.exact)
        eventually(lambda: all(now >= then + count for then, now in zip(before, self.exact, strict=True)))

    def keep_asking(self, client):
        with grpc.insecure_channel(self._address, [("grpc.max_reconnect_backoff_ms", 500)]) as channel:
            for _ in range(_MOST_REQUESTS):
                if self.is_over.wait(0.004 * client):  # out of step, so that a fault always finds a request running
                    return
                prompt, expected = self._answers[next(self._turns) % len(self._answers)]
                try:
                    if _PROTOCOLS[client] == "grpc":
                        answer = self._over_grpc(channel, prompt, len(expected))
                    else:
                        answer = self._over_http(prompt, len(expected))
                except (grpc.RpcError, OSError, http.client.HTTPException) as error:
                    self.errors.append(error)
                    self.is_over.wait(0.2)
                else:
                    if answer == expected:
                        self.exact[client] += 1
                    else:
                        self.wrong.append((expected, answer))

    def _over_grpc(self, channel, prompt, length):
        # With logprobs, no answer comes from the gateway's memory of earlier ones.
        request = pb.CompleteRequest(token_ids=prompt, max_tokens=length, ignore_eos=True, logprobs=0)
        return [token for each in CompletionStub(channel).Complete(request, timeout=120) for token in each.token_ids]

    def _over_http(self, prompt, length):
        body = {"prompt": prompt, "n_predict": length, "ignore_eos": True, "return_tokens": True, "n_probs": 1}
        connection = http.client.HTTPConnection(self._host, timeout=120)
        try:
            connection.request("POST", "/completion", json.dumps(body | {"temperature": 0}))
            reply = connection.getresponse()
            text = reply.read()
        finally:
            connection.close()
        if reply.status != 200:
            raise http.client.HTTPException(f"{reply.status} {text}")
        return json.loads(text)["tokens"]


@contextmanager
def steady_traffic(address, url, answers):
    """Flows from before the block until after it. No answer may be wrong; the caller judges the errors."""
    traffic = Traffic(address, url, answers)
    with ThreadPoolExecutor(len(_PROTOCOLS)) as pool:
        clients = [pool.submit(traffic.keep_asking, client) for client in range(len(_PROTOCOLS))]
        try:
            traffic.wait_for_answers()
            yield traffic
            traffic.wait_for_answers()
        finally:
            traffic.is_over.set()
            print(f"exact {traffic.exact}, wrong {traffic.wrong[:2]}, errors {traffic.errors[:8]}")
    for client in clients:
        client.result()
    assert not traffic.wrong
