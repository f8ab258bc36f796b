"""A worker's loop, over a runner that takes the next step before the last is collected."""

import time

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from foretype.engine.sequence import Sequence
from foretype.protocol.messages import Isolated, Refused, Tokens
from foretype.protocol.request import Priority, SamplingParams
from foretype.worker.loop import StepLoop
from support.engines import add, generate, make_engine, make_request, run_loop_until_idle, step


class Recorder:
    """Stands in for the link to Redis, and notes the runner's calls among the messages."""

    def __init__(self, runner):
        self.events = []
        for name in ("submit", "collect"):
            setattr(runner, name, self._noting(name, getattr(runner, name)))

    def _noting(self, name, call):
        def noted(*arguments):
            self.events.append((name, *arguments))
            return call(*arguments)

        return noted

    def id_beside(self, member):
        return "worker"

    def now(self):
        return time.monotonic()

    def send(self, to, message):
        self.events.append(("send", message))

    async def flush(self):
        pass

    def sent(self, kind):
        return [event[1] for event in self.events if event[0] == "send" and isinstance(event[1], kind)]

    def tokens_of(self, request):
        outputs = [output for message in self.sent(Tokens) for output in message.outputs]
        return [token for output in outputs if output.attempt == request.attempt for token in output.tokens]


async def serve(engine, *requests, when=lambda recorder, loop: None):
    """`when` is called before each plan."""
    recorder = Recorder(engine.runner)
    loop = StepLoop(engine, engine.runner, recorder, aging_s=60)
    for request in requests:
        loop.add(Sequence(request, engine.vocabulary))
    await run_loop_until_idle(loop, lambda: when(recorder, loop))
    assert not engine.batcher.sequences and engine.pool.in_use == 0
    return recorder


async def test_the_device_has_the_next_step_before_the_last_ones_tokens_are_known(tiny):
    request = make_request(range(100, 140), 5)
    recorder = await serve(make_engine(tiny, overlap=True, speculate=False), request)
    assert [recorder.tokens_of(request)] == generate(make_engine(tiny), request)
    order = [name for name, *rest in recorder.events if name != "send" or isinstance(rest[0], Tokens)]
    assert order[:8] == ["submit", "submit", "collect", "send", "submit", "collect", "send", "submit"]
    # After the first, a plan has neither the sequence's tokens nor its blocks or options.
    first, *later = (event[1] for event in recorder.events if event[0] == "submit")
    assert first.setups and first.block_updates
    assert all(not (plan.setups or plan.block_updates or plan.spans[0].tokens) for plan in later)


async def test_a_step_that_lacks_memory_fails_one_request_while_another_step_is_running(tiny):
    engine, mate, large = make_engine(tiny, overlap=True), make_request([5], 20), make_request(range(100, 130))
    submit = engine.runner.submit

    def submit_or_fail(plan):
        if any(len(span.tokens) >= 30 for span in plan.spans):
            submit(replace(plan, spans=[]))
            engine.runner._results.pop()
            raise MemoryError
        submit(plan)

    def add_large(recorder, loop):
        if len(recorder.sent(Tokens)) == 3 and not engine.counters["out_of_memory"]:
            loop.add(Sequence(large, engine.vocabulary))

    engine.runner.submit = submit_or_fail
    recorder = await serve(engine, mate, when=add_large)
    assert [refusal.attempt for refusal in recorder.sent(Refused)] == [large.attempt]
    assert [recorder.tokens_of(mate)] == generate(make_engine(tiny), mate)


async def test_a_suspect_has_the_device_to_itself(tiny):
    engine = make_engine(tiny, overlap=True, speculate=False)
    suspect = make_request([7, 8, 9], 2, suspect=True)

    def add_suspect(recorder, loop):
        if len(recorder.events) == 1:
            loop.add(Sequence(suspect, engine.vocabulary))

    recorder = await serve(engine, make_request([5], 9), when=add_suspect)
    names = ["isolated" if rest and isinstance(rest[0], Isolated) else name for name, *rest in recorder.events]
    calls = [name for name in names if name != "send"]
    assert calls[:5] == ["submit", "collect", "isolated", "submit", "collect"]


def test_removing_sequences_in_mid_step_changes_no_token_of_the_others(tiny):
    plain = make_engine(tiny, speculate=False, prefix_cache=False)
    engine = make_engine(tiny, blocks=7, step_tokens=24, max_running=3, overlap=True)
    engine.step_timer.step_s, engine.step_timer.token_s = 1.0, 1e-6
    # The length of a shared prompt, of the answer, the priority, and the turns at which it comes and is cancelled.
    asks = st.tuples(
        st.integers(1, 70), st.integers(1, 60), st.sampled_from(Priority), st.integers(0, 20), st.integers(1, 60)
    )

    @settings(max_examples=60)
    @example([(9 + number, 60, Priority(2 - number // 2), 2 * number, 60) for number in range(6)], SamplingParams())
    @given(
        st.lists(asks, min_size=2, max_size=7), st.sampled_from([SamplingParams(), SamplingParams(frequency_penalty=1)])
    )
    def check(asks, sampling):
        sequences, turn = {}, 0
        while turn <= 20 or engine.batcher.sequences or engine.in_flight:
            for number, (length, count, priority, comes, stays) in enumerate(asks):
                if turn == comes:
                    request = make_request(range(100, 100 + length), count, priority=priority, sampling=sampling)
                    sequences[number] = add(engine, request)
                elif turn == comes + stays and not sequences[number].transcript.finish:
                    engine.batcher.remove(sequences[number])
            if engine.batcher.sequences or engine.in_flight:
                step(engine)
            turn += 1
        for sequence in sequences.values():
            answer = sequence.tokens[len(sequence.request.prompt) :]
            assert answer == generate(plain, sequence.request)[0][: len(answer)]
        assert engine.pool.in_use == 0

    check()
    assert engine.runner.continued_spans and engine.counters["preemptions"] and engine.counters["accepted_tokens"]


@pytest.mark.parametrize("danger", ["a step in flight", "a copy"])
def test_a_hand_off_waits_for_whatever_may_still_touch_its_blocks(tiny, danger):
    engine = make_engine(tiny, overlap=True, speculate=False)
    if danger == "a copy":
        generate(engine, make_request(range(100, 120), 1))
        add(engine, make_request([*range(100, 110), 5], 1))  # it shares a part of the first one's block
        engine.batcher.admit()
        assert engine.is_over(engine.last_step_to_touch({63}))
    else:
        sequence = add(engine, make_request([5]))
        step(engine)
        engine.batcher.remove(sequence)
    last_step = engine.last_step_to_touch({0})
    assert not engine.is_over(last_step)
    generate(engine)
    assert engine.is_over(last_step)
