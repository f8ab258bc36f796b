"""The gateway has checked every request, but kernels trust what they are given. So a worker checks again."""

from foretype.protocol.messages import MAX_LOGIT_BIASES, MAX_LOGPROBS, Request


def problem_with(request: Request, context: int, vocabulary: int) -> str | None:
    if not request.prompt or not request.length <= request.context <= context:
        return f"a prompt of {len(request.prompt)} tokens and its answer do not fit this worker's context of {context}"
    biased = [token for token, _ in request.sampling.logit_bias]
    tokens = request.prompt + request.stem + request.generated + request.draft + biased
    if min(tokens) < 0 or max(tokens) >= vocabulary:
        return f"a token id is outside the vocabulary of {vocabulary}"
    if len(biased) > MAX_LOGIT_BIASES:
        return f"logit_bias has more than {MAX_LOGIT_BIASES} tokens"
    if not 0 <= (request.logprobs or 0) <= MAX_LOGPROBS:
        return f"logprobs must be from 0 to {MAX_LOGPROBS}"
    if request.stopping.min_confidence and len(request.generated_logprobs) != len(request.generated):
        return "min_confidence needs a log-probability for each token so far"
    if not 0 <= request.sampling.seed < 2**64 or min(request.sampling.top_k, request.sampling.penalty_window) < 0:
        return "seed, top_k and penalty_window must not be negative"
    return None
