"""Fill-in-the-middle prompts.

The current line goes last, after the middle marker. Typing then only changes the prompt's end, which keeps the cache
and lets healing work.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Encoding

from foretype.text.families import FimFamily
from foretype.text.prompt import Prompt, finish_prompt
from foretype.text.tokenizer import Tokenizer

_REPOSITORY_NAME = "project"
_TRIM_STEPS = 8  # input is trimmed by eighths of the budget, so that most keystrokes leave its start alone


@dataclass(frozen=True)
class ContextFile:
    path: str
    text: str


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str = ""
    files: Sequence[ContextFile] = ()  # the most useful last
    path: str = ""


class InfillLayout:
    def __init__(self, tokenizer: Tokenizer, family: FimFamily | None) -> None:
        self._tokenizer = tokenizer
        self._family = family
        self._control = tokenizer.vocabulary.control
        self.end_tokens = [self._control[name] for name in family.markers if name in self._control] if family else []
        self._opening = tokenizer.opening
        if family and family.starts_with_bos and not self._opening and tokenizer.bos is not None:
            self._opening = [tokenizer.bos]

    def prompt(self, infill: Infill, budget: int, heal: bool) -> Prompt:
        """At most `budget` tokens, where the markers leave room. All of the user's text stays text."""
        family = self._family
        if family is None:
            encoding = self._encode(" " * (self._tokenizer.implies_space and bool(infill.prefix)) + infill.prefix)
            tokens = encoding.ids
            tokens = self._opening + tokens[_excess(len(self._opening) + len(tokens), budget) :]
            return finish_prompt(self._tokenizer, tokens, encoding if heal and len(tokens) > 1 else None)

        line_start = infill.prefix.rfind("\n") + 1 if family.middle else 0
        line_encoding = self._encode(infill.prefix[line_start:])
        above = self._ids(" " * family.space_before_prefix + infill.prefix[:line_start])
        line, below = line_encoding.ids, self._ids(infill.suffix)
        files = [self._file(family, file) for file in infill.files]

        # What is farthest from the cursor goes first: other files, the suffix's end, then the prefix's start.
        excess = _excess(len(self._assemble(family, files, infill.path, above, below, line)), budget)
        while files and excess > 0:
            excess -= len(files.pop(0))
        if excess > 0:
            cut = min(excess, max(len(below) - budget // 4, 0))
            below, excess = below[: len(below) - cut], excess - cut
            above, line = above[excess:], line[max(excess - len(above), 0) :]
        tokens = self._assemble(family, files, infill.path, above, below, line)
        return finish_prompt(
            self._tokenizer, tokens, line_encoding if heal and len(line) == len(line_encoding) else None
        )

    def _assemble(
        self, family: FimFamily, files: list[list[int]], path: str, above: list[int], below: list[int], line: list[int]
    ) -> list[int]:
        start = list(self._opening)
        others = [token for file in files for token in file]
        if file_start := self._marker(family.file_start):
            if files and (repository := self._marker(family.repository)):
                start += repository + self._ids(_REPOSITORY_NAME + ("" if family.path_in_prefix else "\n"))
            if files or path or family.suffix_first:
                name = self._ids(f"{path}\n")
                start += others + file_start + ([] if family.path_in_prefix else name)
                above = name + above if family.path_in_prefix else above
        elif self._marker(family.file_end):
            start += others
        else:
            above = others + above  # no marker parts files, so they pass for the top of this one
        before, after = self._marker(family.prefix) + above, self._marker(family.suffix) + below
        return start + (after + before if family.suffix_first else before + after) + self._marker(family.middle) + line

    def _file(self, family: FimFamily, file: ContextFile) -> list[int]:
        text = f"{file.path}\n{file.text}"
        body = self._ids(text if text.endswith("\n") else text + "\n")
        return self._marker(family.file_start) + body + self._marker(family.file_end)

    def _marker(self, name: str | None) -> list[int]:
        return [self._control[name]] if name is not None and name in self._control else []

    def _ids(self, text: str) -> list[int]:
        return self._encode(text).ids

    def _encode(self, text: str) -> Encoding:
        return self._tokenizer.encode(text, markers=False)


def _excess(length: int, budget: int) -> int:
    step = max(budget // _TRIM_STEPS, 1)
    return max(-(-(length - budget) // step), 0) * step
