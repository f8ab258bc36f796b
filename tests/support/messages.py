"""Requests as a gateway sends them. Nothing here needs torch."""

import itertools

from foretype.protocol.messages import Request
from foretype.protocol.request import Priority, SamplingParams, StopConditions

_attempts = itertools.count()


def make_request(prompt, max_tokens=12, **fields):
    defaults = {
        "attempt": f"a{next(_attempts)}",
        "gateway": "gateway",
        "epoch": "epoch",
        "model": "model",
        "revision": "revision",
        "tenant": "tenant",
        "priority": Priority.INTERACTIVE,
        "created": 0.0,
        "sampling": SamplingParams(),
        "ending": StopConditions(max_tokens, room=512 - len(prompt)),
    }
    return Request(prompt=list(prompt), **defaults | fields)
