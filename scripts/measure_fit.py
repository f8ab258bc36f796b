"""Measures how often a suggestion damages its line, on real source files.

    .venv/bin/python scripts/measure_fit.py ~/src/one ~/src/another

Text is cut out of the files at random characters, and a scripted model says exactly what was cut. So this measures the
rules that end a suggestion, and not a model. A suggestion does damage if it doubles text that is already there, drops
part of the line by stopping early, or breaks it by joining two words, splitting an escape or losing a closer.

The judge is the file itself. Pygments, which the rules do not use, says where its brackets, strings and escapes are.
"""

import argparse
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, String

from foretype.protocol.request import Logprob, StopConditions
from foretype.text.transcript import Transcript
from foretype.text.trimmer import fit_at
from foretype.text.vocabulary import Vocabulary

LANGUAGES = {".py": "python", ".rs": "rust", ".ts": "typescript", ".cc": "cpp", ".cpp": "cpp", ".java": "java"}
LANGUAGES[".html"] = "html"
SITUATIONS = ("rest of line", "hole", "closers", "lines", "tabby")
MODELS = ("runs on", "stops", "loses confidence")
DAMAGE = ("doubled", "dropped", "broken")
BRACKETS = {"(": ")", "[": "]", "{": "}"}
BEFORE, AFTER = 1536, 1000  # characters of a window, which begins and ends anywhere


@dataclass(frozen=True)
class Pair:
    """Brackets or quotes. The closer begins at `close`."""

    open: int
    close: int
    closer: str


@dataclass(frozen=True)
class Source:
    text: str
    pairs: list[Pair]
    inside_escapes: set[int]

    def line_end(self, position: int) -> int:
        return self.text.index("\n", position)


@dataclass(frozen=True)
class Case:
    source: Source
    cursor: int
    end: int  # of the text that was cut
    suffix: str
    overwritten: tuple[Pair, ...] | None = None  # with Tabby: the closers that its plug-in hid


@cache
def read(path: Path) -> Source:
    text = path.read_text(errors="replace") + "\n"
    pairs, stack = [], []
    inside_escapes: set[int] = set()
    strings: list[tuple[int, int]] = []
    for start, kind, value in get_lexer_by_name(LANGUAGES[path.suffix]).get_tokens_unprocessed(text):
        end = start + len(value)
        if kind in String.Escape:
            inside_escapes.update(range(start + 1, end))
        if kind in String:
            strings.append((strings.pop()[0] if strings and strings[-1][1] == start else start, end))
        elif kind not in Comment:
            for position, character in enumerate(value, start):
                if character in BRACKETS:
                    stack.append(position)
                elif stack and character == BRACKETS[text[stack[-1]]]:
                    pairs.append(Pair(stack.pop(), position, character))
    for start, end in strings:
        if quoted := re.fullmatch(r"""\w*("{3}|'{3}|["'`]).*\1""", text[start:end], re.DOTALL):
            pairs.append(Pair(start + quoted.end(1) - 1, end - len(quoted[1]), quoted[1]))
    return Source(text, sorted(pairs, key=lambda pair: pair.close), inside_escapes)


def cut(source: Source, situation: str, rng: random.Random) -> Case | None:
    """None if the situation cannot arise at the place that was drawn."""
    text = source.text
    cursor = rng.randrange(len(text))
    line_start, line_end = text.rfind("\n", 0, cursor) + 1, source.line_end(cursor)
    if situation == "rest of line":
        return Case(source, cursor, line_end, text[line_end:])
    if situation == "hole":
        end = rng.randint(cursor, line_end)
        return Case(source, cursor, end, text[end:])
    if situation == "lines":
        end = line_end
        for _ in range(rng.randint(1, 5)):
            end = source.line_end(min(end + 1, len(text) - 1))
        return Case(source, cursor, end, text[end:])
    if situation == "tabby":
        case = cut(source, rng.choice(["rest of line", "hole", "closers", "lines"]), rng)
        return case and as_tabby_sends(case)
    # The editor has closed what the line has opened so far, and nothing else follows.
    around = [pair for pair in source.pairs if line_start <= pair.open < cursor <= pair.close]
    if not around:
        return None
    suffix = "".join(pair.closer for pair in around) + text[source.line_end(around[-1].close) :]
    return Case(source, cursor, around[0].close, suffix)


def as_tabby_sends(case: Case) -> Case:
    """If the rest of the line has no letter or digit, its plug-ins leave it out, and a suggestion replaces it."""
    rest = case.suffix.partition("\n")[0]
    if re.search(r"\w", rest, re.ASCII):
        return replace(case, overwritten=())
    source, suffix = case.source, case.suffix[len(rest) :]
    end = len(source.text) - len(suffix)
    lost = [pair for pair in source.pairs if pair.open < case.cursor and case.end <= pair.close < end]
    return Case(source, case.cursor, end, suffix, tuple(lost))


def suggest(case: Case, model: str, language: str, rng: random.Random) -> str:
    text = case.source.text
    said = text[case.cursor : case.end + (0 if model == "stops" else AFTER)].encode()
    pieces, start = [], 0
    while start < len(said):
        pieces.append(said[start : start + rng.randint(1, 6)])
        start += len(pieces[-1])
    pieces.append(b"")  # the end token
    unlikely = rng.randrange(min(len(pieces), 16)) if model == "loses confidence" else None
    prefix = text[max(case.cursor - BEFORE, 0) : case.cursor]
    fit = fit_at(prefix, case.suffix[:AFTER], 0.3, case.overwritten is not None, language)
    stopping = StopConditions(len(pieces), len(pieces), stop_tokens=(len(pieces) - 1,), fit=fit)
    transcript = Transcript(cast(Vocabulary, SimpleNamespace(pieces=pieces)), stopping)  # it reads only the pieces
    while not transcript.finish:
        transcript.push(transcript.total, Logprob(math.log(0.1 if transcript.total == unlikely else 1), []))
    return transcript.text.decode()


def judge(case: Case, model: str, shown: str) -> str:
    source, end = case.source, case.cursor + len(shown)
    text, missing = source.text, source.text[case.cursor : case.end]
    rest = case.suffix.partition("\n")[0]
    if not shown.strip():
        return "withheld" if missing.strip() else "nothing to say"
    typed = text[text.rfind("\n", 0, case.cursor) + 1 : case.cursor]
    if words(typed + shown + rest) in (words(typed + missing + rest), words(typed + whole_lines(case))):
        return "right"
    if text[case.end : end].strip():
        return "doubled"
    joins_words = re.fullmatch(r"\w\w", shown[-1] + rest[:1])
    loses_closer = any(end < pair.close + len(pair.closer) for pair in case.overwritten or ())
    if joins_words or loses_closer or end in source.inside_escapes:
        return "broken"
    if model == "loses confidence":
        return "shorter"
    if rest.strip() and "\n" in missing:  # only the first line can be offered, and it must leave nothing open
        return "broken" if any(case.cursor <= pair.open < end <= pair.close for pair in source.pairs) else "shorter"
    return "dropped" if rest.strip() or text[end : source.line_end(end)].strip() else "shorter"


def whole_lines(case: Case) -> str:
    """The file's text from the cursor to the end of the last line that lost something."""
    return case.source.text[case.cursor : case.source.line_end(case.end)]


def words(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text)


def cases(paths: list[Path], count: int, seed: str) -> Iterator[tuple[str, Case]]:
    rng = random.Random(seed)
    paths = rng.sample(paths, min(len(paths), 60))
    for situation in SITUATIONS:
        drawn = (cut(read(rng.choice(paths)), situation, rng) for _ in range(100 * count))
        for _, case in zip(range(count), filter(None, drawn), strict=False):
            yield situation, case


def files_by_language(folders: list[Path]) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for path in sorted(path for folder in folders for path in folder.rglob("*")):
        if path.suffix in LANGUAGES and path.is_file():
            files[LANGUAGES[path.suffix]].append(path)
    return dict(sorted(files.items()))


def shares(verdicts: Counter[str]) -> tuple[float, float]:
    """Those that did damage, of the suggestions shown; and those withheld, of all cases."""
    damaged = sum(verdicts[name] for name in DAMAGE)
    return damaged / max(damaged + verdicts["right"] + verdicts["shorter"], 1), verdicts["withheld"] / verdicts.total()


def show(case: Case, shown: str) -> str:
    text = case.source.text
    place = text[max(case.cursor - 70, 0) : case.cursor] + "▮" + case.suffix[:50]
    return f"{place!r}\n    cut {text[case.cursor : case.end][:100]!r}\n    got {shown[:100]!r}"


def print_table(counts: dict[tuple[str, str], Counter[str]]) -> None:
    columns = ("right", "shorter", *DAMAGE, "withheld")
    print(f"{'':26}{'cases':>9}", *(f"{name:>9}" for name in columns), " damage of shown, withheld of all")
    for (naming, row), count in sorted(counts.items()):
        numbers = [f"{count[name]:9}" for name in columns] + [f"{share:8.2%}" for share in shares(count)]
        print(f"{naming:9}{row:17}{count.total():9}", *numbers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--cases", type=int, default=400, help="for each language and situation")
    parser.add_argument("--model", choices=MODELS, default=MODELS[0], help="what it does after the text that was cut")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--show", nargs="*", default=[], help="verdicts whose cases are printed")
    args = parser.parse_args()

    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for language, paths in files_by_language(args.folders).items():
        for number, (situation, case) in enumerate(cases(paths, args.cases, args.seed + language)):
            for naming, named in (("named", language), ("unnamed", "")):
                shown = suggest(case, args.model, named, random.Random(number))
                verdict = judge(case, args.model, shown)
                for row in ("all", f"in {language}", f"on {situation}"):
                    counts[naming, row][verdict] += 1
                if verdict in args.show:
                    print(f"{verdict}, {naming} {language}, {situation}: {show(case, shown)}")
    print_table(counts)


if __name__ == "__main__":
    main()
