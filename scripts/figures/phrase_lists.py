"""The search in a list of a million phrases: how often its first entry is the best, and its time."""

import heapq
import math
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from figures.servers import Setup
from figures.tables import Figures
from foretype.client import Client, Options

_CONTEXT = "Recent searches:\n{}\n{}\n"
_KINDS = """backpack, bath towel, bed frame, belt, bike lock, blanket, bookshelf, boots, bread knife, candle, cardigan,
ceiling lamp, chess set, coffee grinder, curtains, cutting board, desk, dining table, dog bed, doormat, dress, earrings,
frying pan, garden chair, gloves, hammock, headphones, hiking boots, ice bucket, jacket, jeans, kettle, laptop bag,
lunch box, mirror, mug, necklace, notebook, office chair, oven dish, phone case, picture frame, pillow, plant pot,
quilt, raincoat, rug, running shoes, salad bowl, sandals, scarf, shirt, sleeping bag, sofa, socks, suitcase, sunglasses,
teapot, tent, toaster, umbrella, vase, wallet, wall clock, water bottle, wine glass, yoga mat, zip hoodie"""
_TRAITS = """black, blue, brown, cheap, classic, compact, extra large, folding, green, grey, handmade, insulated, kids,
light, mens, modern, navy, orange, pink, red, round, small, striped, used, vintage, waterproof, white, womens, yellow"""
_MATERIALS = "bamboo, canvas, ceramic, copper, cotton, glass, leather, linen, marble, oak, plastic, silk, steel, wool"
_ENDINGS = "for travel, for two, gift set, on sale, set of 4, size 10, size 42, under 50, with lid, with pockets"

Tokens = tuple[int, ...]


def _shop(chance: random.Random) -> Iterator[str]:
    """Searches in a made-up shop, with 2,000 made-up brands. Each part's values are popular by Zipf's law."""
    syllables = [start + vowel for start in "bcdfghjklmnprstvwz" for vowel in "aeiou"]
    brands = ["".join(chance.choices(syllables, k=chance.randint(2, 3))).title() for _ in range(2000)]
    others = [re.split(r",\s", text) for text in (_TRAITS, _MATERIALS, _KINDS, _ENDINGS)]
    parts = [chance.sample(values, len(values)) for values in (brands, *others)]
    while True:
        columns = [chance.choices(values, [1 / (1 + i) for i in range(len(values))], k=10_000) for values in parts]
        for row in zip(*columns, strict=True):
            shares = zip(row, (0.6, 0.6, 0.4, 1, 0.3), strict=True)
            yield " ".join(part for part, share in shares if chance.random() < share)


def draw_phrases(size: int) -> Counter[str]:
    """Draws until so many differ, and counts how often each came."""
    drawn: Counter[str] = Counter()
    source = _shop(random.Random(0))
    while len(drawn) < size:
        drawn[next(source)] += 1
    return drawn


def questions(phrases: dict[str, int], count: int, seed: int) -> list[tuple[str, str]]:
    """Two earlier searches as the context, and the first 1 to 8 characters of a third, all drawn by their counts."""
    chance = random.Random(seed)
    drawn = iter(chance.choices(list(phrases), list(phrases.values()), k=3 * count))
    triples = zip(drawn, drawn, drawn, strict=True)
    return [(_CONTEXT.format(one, two), three[: chance.randint(1, 8)].lower()) for one, two, three in triples]


class Oracle:
    """Scores with transformers. It skips only phrases whose beginning already scores below the best whole one."""

    def __init__(self, model: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)

    def best(self, context: str, phrases: dict[str, int]) -> str:
        prompt = self._tokenizer(context).input_ids
        spellings = self._tokenizer(list(phrases), add_special_tokens=False).input_ids
        texts = dict(zip(map(tuple, spellings), phrases, strict=True))
        weights = {tokens: math.log(phrases[text]) for tokens, text in texts.items()}
        best: tuple[float, Tokens] = (-math.inf, ())
        waiting: list[tuple[float, Tokens, float, list[Tokens]]] = [(-math.inf, (), 0.0, list(texts))]
        while batch := [heapq.heappop(waiting) for _ in range(16) if waiting and -waiting[0][0] > best[0]]:
            rows = self._following([[*prompt, *path] for _, path, _, _ in batch])
            for (_, path, logprob, members), row in zip(batch, rows, strict=True):
                groups: defaultdict[int, list[Tokens]] = defaultdict(list)
                for tokens in members:
                    if tokens != path:
                        groups[tokens[len(path)]].append(tokens)
                values = row[list(groups)].tolist()
                if path in weights:
                    share = max(1 - sum(map(math.exp, values)), 1e-6)
                    best = max(best, (logprob + math.log(share) + weights[path], path))
                for (token, group), value in zip(groups.items(), values, strict=True):
                    bound, longer = logprob + value + max(map(weights.__getitem__, group)), (*path, token)
                    if group == [longer]:
                        best = max(best, (bound, longer))
                    else:
                        heapq.heappush(waiting, (-bound, longer, logprob + value, group))
        return texts[best[1]]

    def _following(self, sequences: list[list[int]]) -> torch.Tensor:
        padded = torch.tensor([each + [0] * (max(map(len, sequences)) - len(each)) for each in sequences])
        hidden = self._model.base_model(padded).last_hidden_state
        last = hidden[torch.arange(len(sequences)), torch.tensor([len(each) - 1 for each in sequences])]
        return self._model.get_output_embeddings()(last).log_softmax(-1)


def lists(setup: Setup) -> Figures:
    """Each prefix gets one completion, five entries of any text and five phrases in turn, with the context cached."""
    phrases = draw_phrases(setup.scaled(1_000_000))
    file = setup.folder / "shop.tsv"
    file.write_text("".join(f"{phrase}\t{count}\n" for phrase, count in phrases.items()))
    asked = questions(phrases, setup.scaled(200), seed=0)
    kinds: dict[str, Options] = {
        "One completion": {"stop": "\n"},
        "A ranked list of five": {"n": 5, "ranked": True, "stop": "\n"},
        f"Five from a list of {len(phrases):,} phrases": {"n": 5, "phrases": "shop"},
    }
    times_ms: dict[str, list[float]] = {kind: [] for kind in kinds}
    firsts = []
    with setup.foretype("--phrases", f"shop={file}") as server, Client(server.grpc_address) as client:
        for context, typed in asked:
            client.complete(context + typed, max_tokens=1)
            for kind, options in kinds.items():
                began = time.perf_counter()
                answer = client.complete(context + typed, **options)
                times_ms[kind].append(1000 * (time.perf_counter() - began))
            firsts.append(typed.removesuffix(answer.replaces) + answer.text)
    file.unlink()

    oracle, best = Oracle(setup.model), 0
    for (context, typed), first in zip(asked, firsts, strict=True):
        matching = {phrase: count for phrase, count in phrases.items() if phrase.lower().startswith(typed)}
        best += oracle.best(context, matching) == first
    rows = [[kind, f"{statistics.mean(times):.0f} ms", ""] for kind, times in times_ms.items()]
    rows[-1][-1] = f"{best} of {len(asked)}"
    return Figures({"lists": [["Request", "Mean time", "The first entry is the best phrase"], *rows]})
