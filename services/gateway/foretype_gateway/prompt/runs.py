"""The inputs of a mixed choice's runs: each is its request's prompt, followed by the suggestion so far."""

from msgspec.structs import replace

from foretype.protocol.request import Fit
from foretype.text.prompt import Prompt, finish_prompt, usual_stem
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.prompt.tokenizing import TokenizedInput
from foretype_gateway.workspace.cutting import LEAST_CONFIDENCE

# Of `min_confidence`, at which a worker ends a run. The mixture mostly ends it sooner, or else asks for another.
_RUN_CONFIDENCE_SHARE = 0.5
_LATER_RUNS_TOKENS = 32  # an answer may have many, and type-through sets memory aside for each by this


def run_input(model: ServedModel, whole: TokenizedInput, text: bytes, max_tokens: int) -> TokenizedInput | None:
    """None if there is no room for it. Every run has a confidence, so that its tokens come with their probabilities."""
    confidence = max(_RUN_CONFIDENCE_SHARE * whole.ending.min_confidence, LEAST_CONFIDENCE)
    fit = replace(whole.ending.fit, min_confidence=confidence) if whole.ending.fit else Fit(confidence)
    if not text:
        return replace(whole, ending=replace(whole.ending, fit=fit), workspace=None, blocked=())
    prompt = _prompt_with(model, whole.prompt.tokens, whole.tail + text)
    room = len(whole.prompt.tokens) + whole.ending.room - len(prompt.tokens) if prompt else 0
    if prompt is None or room <= len(prompt.taken_back):
        return None
    return replace(
        whole,
        prompt=prompt,
        tail=model.vocabulary.spell(prompt.taken_back),
        stem=usual_stem(model.tokenizer, prompt),
        ending=replace(
            whole.ending, max_tokens=min(max_tokens, room, _LATER_RUNS_TOKENS), room=room, fit=Fit(confidence)
        ),
        draft=[],
        workspace=None,
        blocked=(),  # the mixed choice looks for them in the text that it chooses
    )


def _prompt_with(model: ServedModel, tokens: list[int], text: bytes) -> Prompt | None:
    """Healed like a request at that place, so that typing up to there is answered from this run."""
    encoding = model.tokenizer.encode(text.decode(errors="ignore"), markers=False)
    if max(encoding.ids, default=0) < len(model.vocabulary.pieces) and model.vocabulary.spell(encoding.ids) == text:
        return finish_prompt(model.tokenizer, tokens + encoding.ids, encoding)
    spelling = model.vocabulary.spelling_of(text)  # it ends in half a character, or the tokenizer normalizes it
    return Prompt(tokens + spelling) if spelling else None
