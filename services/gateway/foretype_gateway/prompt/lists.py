"""What a decode worker is asked for a ranked list, of any text or of phrases."""

from msgspec.structs import replace

from foretype.protocol.request import MAX_PHRASE_BYTES, Phrases, RankedList, StopConditions
from foretype.text.prompt import Prompt
from foretype_gateway.access.admission import AdmittedRequest
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.request import PhraseOptions

_USUAL_PHRASE_TOKENS = 8  # for the scheduler's estimates
_LONGEST_TYPED = 4 * MAX_PHRASE_BYTES  # characters. No phrase begins with so many, even with their accents apart.


def ranked_list(admitted: AdmittedRequest, before: str) -> RankedList:
    request, blocked = admitted.request, tuple(words.as_text for words in admitted.blocked)
    return RankedList(request.n, request.ending.min_confidence or 0, before if blocked else before[-2:], blocked)


def with_phrases(
    model: ServedModel, options: PhraseOptions, context_prompt: Prompt, ranked: RankedList, context: int
) -> tuple[Prompt, StopConditions, RankedList]:
    """A space at the prompt's end is taken back, since a tokenizer joins it to the word after it."""
    tokens = context_prompt.tokens
    after_space = len(tokens) > 1 and model.vocabulary.pieces[tokens[-1]] == b" "
    prompt = Prompt(tokens[:-1], omitted=context_prompt.omitted) if after_space else context_prompt
    after_space |= not ranked.before and model.tokenizer.implies_space
    lead = " " if after_space else ""
    given = tuple(dict.fromkeys(tuple(model.guess_tokens((lead + each).encode())) for each in options.guided_choice))
    phrases = Phrases(options.name, (options.typed or "")[:_LONGEST_TYPED], after_space, given)
    longest = MAX_PHRASE_BYTES + 1 if options.name else max(map(len, given), default=1)
    room = min(longest, context - len(prompt.tokens))
    return prompt, StopConditions(min(_USUAL_PHRASE_TOKENS, room), room), replace(ranked, phrases=phrases)
