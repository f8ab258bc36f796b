"""The steps that editors cause, and the least that a card must read and multiply for each."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from foretype.protocol.request import SamplingParams
from foretype.runner.plan import SlotSpan
from gpu_check.sizes import Size

_SAMPLINGS = {
    "top-p": SamplingParams(temperature=0.8, top_p=0.95),
    "top-k with top-p": SamplingParams(temperature=0.8, top_p=0.95, top_k=40),
}


class Case(NamedTuple):
    """One step, in which each editor has `Size.context` tokens cached."""

    name: str
    tails: Sequence[int]  # the new tokens of each editor; 1 is a decode step's
    draft_tokens: int = 0
    heals: bool = False
    has_min_confidence: bool = False
    sampling: SamplingParams = SamplingParams()

    def editors_that_fit(self, sequences: int, step_tokens: int, sampled_rows: int) -> int:
        editors = min(len(self.tails), sequences, sampled_rows // (1 + self.draft_tokens))
        while sum(self.tails[:editors]) + editors * self.draft_tokens > step_tokens:
            editors -= 1
        return editors


def cases(size: Size) -> Iterator[Case]:
    for editors in size.editors:
        yield Case(f"decode of {editors}", [1] * editors)
        for name, sampling in _SAMPLINGS.items():
            yield Case(f"decode of {editors}, {name}", [1] * editors, sampling=sampling)
    for tail in size.tails:
        yield Case(f"tail of {tail}", [tail])
    many, short = size.editors[1], size.tails[1]
    yield Case(f"{len(size.tails) * 2} tails of every length", list(islice(cycle(size.tails), len(size.tails) * 2)))
    yield Case(f"tail of {size.tails[-1]} beside a decode of {many - 1}", [size.tails[-1]] + [1] * (many - 1))
    for editors in (1, many):
        name, tails = f"{editors} x tail of {short}", [short] * editors
        if editors > 1:
            yield Case(name, tails)
        yield Case(f"{name}, drafts", tails, draft_tokens=size.draft_tokens)
        yield Case(f"{name}, healing", tails, heals=True)
        yield Case(f"{name}, min_confidence", tails, has_min_confidence=True)
        yield Case(f"{name}, all three", tails, size.draft_tokens, heals=True, has_min_confidence=True)


class Work(NamedTuple):
    bytes_read: float
    operations: int


def least_work(size: Size, spans: Sequence[SlotSpan], weight_bytes: int, token_bytes: float) -> Work:
    """With the weights and each sequence's KV read once. In the last layer only sampled rows go on after QKV."""
    qkv = size.hidden * (size.hidden + 2 * size.kv_heads * size.hidden // size.heads)
    after_qkv = size.hidden * (size.hidden + 3 * size.intermediate)
    head = size.hidden * size.vocabulary
    weights = size.layers * (qkv + after_qkv) + head
    bytes_read, multiplications = float(weights * weight_bytes), 0
    for span in spans:
        assert span.start is not None
        rows, end = len(span.tokens), span.start + len(span.tokens)
        bytes_read += end * token_bytes
        multiplications += size.layers * qkv * rows + head * span.wanted
        for layers, count in ((size.layers - 1, rows), (1, span.wanted)):
            keys = sum(range(end - count + 1, end + 1))  # that these rows attend to, all together
            multiplications += layers * (after_qkv * count + 2 * size.hidden * keys)
    return Work(bytes_read, 2 * multiplications)
