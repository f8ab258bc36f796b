"""A step never samples more rows than its runner has room for, and that changes no answer."""

import itertools

import pytest

from foretype.model.checkpoint import Checkpoint
from foretype.protocol.request import RankedList, StopConditions
from foretype.text.tokenizer import Tokenizer
from support import tokenizing
from support.engines import generate, make_engine, make_request, run_to_end, text_request


def answers_and_most_rows(engine, requests):
    engine.step_timer.step_s, engine.step_timer.token_s = 1.0, 1e-6  # rows are free, so every guess is drafted
    outputs, rows, submit = [], [], engine.runner.submit

    def submit_what_fits(plan):
        rows.append(sum(span.wanted for span in plan.spans))
        assert rows[-1] <= engine.capacity.sampled_rows
        submit(plan)

    engine.runner.submit = submit_what_fits
    run_to_end(engine, *requests, outputs=outputs)
    found = {request.attempt: [] for request in requests}
    for output in outputs:
        found[output.attempt] += [*(output.prompt_logprobs or ()), *(output.ranked or ())]
        found[output.attempt] += itertools.zip_longest(output.tokens, output.logprobs or ())
    return list(found.values()), max(rows)


@pytest.mark.parametrize("overlap", [False, True], ids=["in series", "planned ahead"])
@pytest.mark.parametrize(("limit", "most"), [(1, 4), (7, 7)], ids=["a row for each sequence", "a few more"])
def test_drafts_healing_scoring_and_ranked_lists_share_the_sampled_rows(tiny, overlap, limit, most):
    tokenizer, text = Tokenizer(Checkpoint(str(tiny))), tokenizing.source("textwrap")
    stopping = StopConditions(6, room=100)
    [known] = generate(make_engine(tiny), make_request([5, 6, 7], 30))
    requests = [
        make_request(range(100, 230), 9, logprobs=1, score_prompt=True),
        make_request([5, 6, 7], 30, draft=known),
        make_request(range(300, 340), 0, logprobs=0, score_prompt=True),
        *(text_request(tokenizer, text[at : at + 150], stopping, logprobs=2) for at in range(0, 900, 150)),
        text_request(tokenizer, text[:120], stopping, ranked=RankedList(5)),
    ]
    expected, rows = answers_and_most_rows(make_engine(tiny, max_running=4), requests)
    assert rows > 20 and all(expected)

    engine = make_engine(tiny, max_running=4, overlap=overlap, sampled_limit=limit)
    assert answers_and_most_rows(engine, requests) == (expected, most)
    assert answers_and_most_rows(engine, requests[1:2]) == (expected[1:2], most)  # a draft alone fills them too
