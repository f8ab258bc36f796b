"""Which of a worker's outputs go at once, and which wait for others."""

import asyncio
from types import SimpleNamespace

from foretype.engine.sequence import Sequence
from foretype.protocol.errors import Fault
from foretype.protocol.messages import Output, Refused
from foretype.worker.outbox import Outbox
from support.messages import make_request

SILENT, LETTER = 0, 1
VOCABULARY = SimpleNamespace(pieces=[b"", b"a"], line_ends=frozenset())


class Stream:
    def __init__(self, interval_s, max_tokens):
        self.outbox, self.messages = Outbox(self, interval_s), asyncio.Queue()
        self.sequence = Sequence(make_request([LETTER], max_tokens), VOCABULARY)

    def id_beside(self, member):
        return "worker"

    def send(self, to, message):
        self.messages.put_nowait(message)

    def step(self, *tokens):
        transcript = self.sequence.transcript
        for token in tokens:
            transcript.push(token)
            output = Output("attempt", transcript.total - 1, [token], done=bool(transcript.finish))
            self.outbox.send_tokens([(self.sequence, output)])

    def sent(self):
        return [self.messages.get_nowait() for _ in range(self.messages.qsize())]


def indexes(messages):
    return [[output.index for output in message.outputs] for message in messages]


async def test_only_the_middle_of_an_answer_is_held():
    stream = Stream(3600, 6)
    stream.step(SILENT, SILENT, LETTER, LETTER, LETTER)
    assert indexes(stream.sent()) == [[0], [1], [2]]
    stream.step(LETTER)
    assert indexes(stream.sent()) == [[3, 4, 5]]


async def test_held_tokens_go_even_if_no_step_follows():
    stream = Stream(0.05, 6)
    stream.step(LETTER, LETTER)
    assert indexes([await stream.messages.get(), await stream.messages.get()]) == [[0], [1]]


async def test_without_an_interval_every_step_is_sent():
    stream = Stream(0, 6)
    stream.step(LETTER, LETTER, LETTER)
    assert indexes(stream.sent()) == [[0], [1], [2]]


async def test_a_refusal_does_not_overtake_held_tokens():
    stream = Stream(3600, 6)
    stream.step(LETTER, LETTER)
    stream.outbox.refuse(stream.sequence.request, Fault.OVERLOADED, "no memory")
    *tokens, last = stream.sent()
    assert indexes(tokens) == [[0], [1]] and isinstance(last, Refused)
