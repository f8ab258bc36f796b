"""Says in plain sentences why a request was slow, empty or cut, and what to do about it."""

from typing import NamedTuple

from foretype.protocol.ended_requests import SLOW_MS, EndedRequest, TimedStage
from foretype.protocol.errors import Fault

_KEYSTROKE_TOKENS = 32  # a worker that is free computes so few in about one step

_ENDINGS = {
    "min_confidence": "the model was less sure than min_confidence asks",
    "did_not_fit": "the model's text did not fit the text around the cursor, or repeated it",
    "blocked_word": "the model wrote a blocked word",
    "stop": "the model wrote a stop string or left the block at once",
    "end_of_text": "the model ended its text at once",
    "max_tokens": "it reached max_tokens",
    "context_full": "it reached the end of the model's context",
    "time_up": "its time was up",
    "cancelled": "it was cancelled, usually by the next keystroke",
    "deadline": "its deadline passed",
    "error": "it failed",
    "no_entry": "no entry was likely enough, allowed, and a match for what was typed",
    "warm_up": "it asked for no tokens, as a warm-up does",
}
_PROMPT_CUTS = {
    "excerpt": "Only an excerpt around the cursor was used, to answer in time.",
    "trimmed_prompt": "Part of its text was left out of the prompt.",
}
_LOSSES = {
    "worker": ("its worker was lost", "Read that worker's log. Lack of memory is a common cause."),
    "scheduler": ("the scheduler changed", "Read the schedulers' logs, and run a second one as a standby."),
    "redis": ("the gateway lost Redis", "Read Redis's log, and check the network between them."),
    "gap": ("a message was lost", "Check whether Redis was full, or its keys were deleted."),
    "unserved": ("no worker or scheduler was serving its model", "`foretype status` names what is missing."),
}
_REFUSAL_ADVICE: dict[str, str] = {
    Fault.OVERLOADED: "See who is flooding with `foretype requests`, or add workers.",
    Fault.RATE_LIMITED: "Raise the limit of the key or its tenant in the keys file.",
    Fault.UNAUTHENTICATED: "Check the key with `foretype keys list`.",
    Fault.UNAVAILABLE: "`foretype status` names what is missing.",
}


class Verdict(NamedTuple):
    why: str
    advice: str = ""


def judge(request: EndedRequest) -> Verdict:
    sentences = [f"It failed: {request.cause}."] if request.cause else []
    advice = _REFUSAL_ADVICE.get(request.outcome, "")
    if request.late or request.ms > SLOW_MS:
        if request.late == "answer_within_ms":
            sentences.append(f"It missed its time of {request.answer_within_ms:,} ms.")
        blame = _blame(request)
        sentences.append(blame.why)
        advice = advice or blame.advice
    elif not request.cause:
        sentences.append("It was not slow in the server.")
    if request.typed_through_tokens and not request.decode_worker:
        sentences.append("It was answered from an earlier suggestion or the workspace, without a worker.")
    if request.empty and not request.cause:
        sentences.append(f"It was empty because {_ENDINGS.get(request.empty, request.empty)}.")
        if request.empty == "min_confidence":
            advice = advice or "Lower min_confidence to see more suggestions, of which more will be wrong."
    for reason in filter(None, request.cut.split(",")):
        sentences.append(_PROMPT_CUTS.get(reason) or f"It ended early because {_ENDINGS.get(reason, reason)}.")
    return Verdict(" ".join(sentences), advice)


def _blame(request: EndedRequest) -> Verdict:
    stage = request.slowest_stage
    if stage is None:
        return Verdict("Its line has no stage times.", "Upgrade the gateway to 0.3.0 or later.")
    what, advice = _STAGE_VERDICTS[stage](request)
    return Verdict(f"It spent {request.stage_ms(stage):,.0f} of its {request.ms:,.0f} ms {what}.", advice)


def _in_gateway(_: EndedRequest) -> Verdict:
    return Verdict(
        "in the gateway, which tokenizes it and asks Redis about its limits and its editor",
        "Check the gateway's CPU use and Redis's latency. Add gateway processes if it is busy.",
    )


def _in_queue(request: EndedRequest) -> Verdict:
    flood = "`foretype requests` shows whether one key is flooding."
    if role := request.waited_for:
        return Verdict(f"in the queue, because no {role} worker had room", f"Add {role} workers. {flood}")
    return Verdict(
        "in the queue, waiting for a worker", f"Add workers; foretype_queue_blocked_seconds_total says which. {flood}"
    )


def _in_prefill(request: EndedRequest) -> Verdict:
    worker = request.prefill_worker or request.decode_worker
    role = "prefill" if request.prefill_worker else "decode"
    computed, prompt = request.computed_tokens, request.computed_tokens + request.cached_tokens
    remedy = "Add cores or GPUs" if request.answer_within_ms else "Set answer_within_ms, or send less context"
    cold = (
        f"The cache is cold after a file is opened or the cursor jumps. {remedy}. "
        "If every keystroke is cold, raise --kv-cache-tokens."
    )
    if request.cancelled_tokens:
        what = f"on {worker}, which had not finished its prompt of {request.cancelled_tokens:,} tokens"
        return Verdict(what, f"That worker was busy, or the prompt was not cached. {cold}")
    if computed > _KEYSTROKE_TOKENS:
        return Verdict(f"on {worker}, computing {computed:,} of {prompt:,} prompt tokens that were not cached", cold)
    if request.ranked and role == "decode":  # one output covers the prompt and the search
        return _in_decode(request)
    what = f"waiting for {worker}, which had only {computed} of its prompt tokens to compute"
    return Verdict(what, f"That worker was busy with other requests, or short of CPU. Add {role} workers or cores.")


def _in_handoff(request: EndedRequest) -> Verdict:
    between = f"from {request.prefill_worker} to {request.decode_worker}"
    if request.handoff_failed:
        what = f"computing its prompt again, because the hand-off {between} failed"
        return Verdict(what, "`foretype status` and the decode worker's log name the cause.")
    return Verdict(
        f"handing its KV cache off {between}", "Check their network, and the transport in `foretype status`."
    )


def _in_decode(request: EndedRequest) -> Verdict:
    if request.ranked:
        what = f"searching for a ranked list on {request.decode_worker}"
        return Verdict(what, "Ask for fewer or shorter entries, or add decode workers.")
    what = f"generating its answer on {request.decode_worker}"
    remedy = "use faster hardware or a smaller model" if request.answer_within_ms else "set answer_within_ms"
    return Verdict(
        what, f"If this happens only under load, add decode workers. Otherwise, lower max_tokens or {remedy}."
    )


def _lost(request: EndedRequest) -> Verdict:
    cause, advice = _LOSSES.get(request.lost_cause, (request.lost_cause, ""))
    workers = f" ({request.lost_workers})" if request.lost_workers else ""
    return Verdict(f"{'recovering' if request.lost_attempts else 'waiting'}, because {cause}{workers}", advice)


def _with_client(_: EndedRequest) -> Verdict:
    return Verdict(
        "receiving the request or sending the answer",
        "Check the client's network and any proxy. If all clients show this, check the gateway's CPU use.",
    )


_STAGE_VERDICTS = {
    TimedStage.GATEWAY: _in_gateway,
    TimedStage.QUEUE: _in_queue,
    TimedStage.PREFILL: _in_prefill,
    TimedStage.HANDOFF: _in_handoff,
    TimedStage.DECODE: _in_decode,
    TimedStage.LOST: _lost,
    TimedStage.CLIENT: _with_client,
}
