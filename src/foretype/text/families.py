"""The fill-in-the-middle formats, by model family, and the source that each layout follows.

- Qwen2.5-Coder and Qwen3-Coder: the examples in Qwen's repository, also for the stops. A file starts with
  `<|file_sep|>path`, after one `<|repo_name|>`.
- Granite 4: Continue's template. We found no format of IBM's for files, so a comment names each.
- StarCoder2: its paper. A file starts with `<file_sep>path`, after one `<repo_name>`, and the edited file's path
  follows the prefix marker.
- StarCoder, Granite Code and Granite 3: StarCoder's training format for one file, with `<filename>path` inside the
  prefix. We found none for several files, and none of IBM's.
- Mellum: its model card, which has `<filename>path` and the suffix first. JetBrains' SDK has the prefix first.
- DeepSeek-Coder: its README, with paths in comments, and also for token 32014, which ends an instruct model's infill.
- CodeLlama: Meta's `generation.py`. Meta gives no format for files, so a comment names each.
- Codestral: mistral-common. It has no format for files, so the header `+++++ path` is Continue's.
- CodeGemma: its report. A file starts with its path, and ends with `<|file_separator|>`.
- Seed-Coder: its report, which gives no format for files, so a comment names each.

A comment has the syntax of its file's language. Files with a comment or Codestral's header go at the top of the prefix,
with a blank line after each. Every marker of a family ends an answer.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from foretype.protocol.errors import StartupError


@dataclass(frozen=True)
class FimFamily:
    name: str
    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False
    starts_with_bos: bool = False
    space_before_prefix: bool = False  # the one that SentencePiece implies at the start of a text
    before_suffix: str = ""  # the suffix is tokenized as if it followed this text
    repository: str | None = None
    file_start: str | None = None
    file_end: str | None = None
    header_sign: str | None = None  # without a file marker, this starts the line with a path; None is a comment's sign
    path_in_prefix: bool = False  # the edited file's path follows the prefix marker
    files_in_prefix: bool = False  # so do the other files
    paths_in_comments: bool = False  # it was trained on them. Others get them only to tell one file from the next.
    other_endings: tuple[str, ...] = ()

    @property
    def required(self) -> list[str]:
        return [marker for marker in (self.prefix, self.suffix, self.middle) if marker]

    @property
    def markers(self) -> list[str]:
        optional = (self.repository, self.file_start, self.file_end, *self.other_endings)
        return self.required + [marker for marker in optional if marker]


_PIPED = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_ANGLED = ("<fim_prefix>", "<fim_suffix>", "<fim_middle>")

# The endings include the base model's end of a document: an instruct model names another as its own, yet ends an infill
# with that one.
_FAMILIES = (
    FimFamily(
        "qwen",
        *_PIPED,
        repository="<|repo_name|>",
        file_start="<|file_sep|>",
        # The last three are Granite 4's.
        other_endings=("<|endoftext|>", "<|im_end|>", "<|fim_pad|>", "<|end_of_text|>", "<|filename|>", "<|reponame|>"),
    ),
    FimFamily(
        "codegemma",
        *_PIPED,
        starts_with_bos=True,
        file_end="<|file_separator|>",
        other_endings=("<eos>", "<end_of_turn>"),
    ),
    FimFamily(
        "starcoder",
        *_ANGLED,
        repository="<repo_name>",
        file_start="<file_sep>",
        path_in_prefix=True,
        other_endings=("<|endoftext|>", "<|end_of_text|>", "<fim_pad>", "<filename>", "<reponame>"),
    ),
    FimFamily(
        "mellum",
        *_ANGLED,
        suffix_first=True,
        file_start="<filename>",
        other_endings=("<|endoftext|>", "<fim_pad>", "<reponame>"),
    ),
    FimFamily(
        "deepseek",
        *("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
        starts_with_bos=True,
        paths_in_comments=True,
        other_endings=("<｜end▁of▁sentence｜>", "<|EOT|>"),
    ),
    FimFamily(
        "codellama",
        *("▁<PRE>", "▁<SUF>", "▁<MID>"),
        starts_with_bos=True,
        space_before_prefix=True,
        other_endings=("▁<EOT>", "</s>"),
    ),
    FimFamily(
        "codestral",
        *("[PREFIX]", "[SUFFIX]", None),
        suffix_first=True,
        starts_with_bos=True,
        space_before_prefix=True,
        before_suffix="☺",  # as in mistral-common. With Tekken, that changes how its first word is cut.
        header_sign="+++++",
        other_endings=("[MIDDLE]", "</s>"),
    ),
    FimFamily(
        "seed-coder",
        *("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"),
        suffix_first=True,
        other_endings=("<[end▁of▁sentence]>", "<[begin▁of▁sentence]>", "<[PAD▁TOKEN]>", "<[SEP▁TOKEN]>"),
    ),
)
FAMILIES = {family.name: family for family in _FAMILIES}


def families_in(vocabulary: Container[str]) -> list[str]:
    return [name for name, family in FAMILIES.items() if all(marker in vocabulary for marker in family.required)]


def choose_family(
    setting: str, model: str, vocabulary: Container[str], named: Mapping[str, str] | None = None
) -> FimFamily | None:
    """`setting` is a family's name, "auto" or "none". `model` holds all the names that the model goes by.

    `named` has the markers that a GGUF file's header names, by their fields in FimFamily.
    """
    if setting == "none":
        return None
    if setting == "auto":
        family = _detect(model, vocabulary, named or {})
    elif setting not in FAMILIES:
        raise StartupError(f"--fim must be auto, none or one of {', '.join(FAMILIES)}, not {setting!r}")
    elif setting not in families_in(vocabulary):
        needed = " ".join(FAMILIES[setting].required)
        raise StartupError(f"--fim {setting} needs the tokens {needed}; {model} lacks them")
    else:
        family = FAMILIES[setting]
    return family and _with_file_markers(family, vocabulary, named or {})


def _detect(model: str, vocabulary: Container[str], named: Mapping[str, str]) -> FimFamily | None:
    possible = families_in(vocabulary)
    if "prefix" in named and "suffix" in named:
        prefix, suffix, middle = named["prefix"], named["suffix"], named.get("middle")
        possible = [name for name in possible if FAMILIES[name].required[:2] == [prefix, suffix]]
        if not possible and middle:
            return FimFamily("gguf", prefix, suffix, middle)
        if not possible:  # only Codestral does without a middle marker
            return replace(FAMILIES["codestral"], prefix=prefix, suffix=suffix)
    if "codegemma" in possible and "<|file_separator|>" in vocabulary:
        return FAMILIES["codegemma"]
    # Mellum's markers are StarCoder's, whose vocabulary has no tags for roles.
    if "mellum" in possible and ("mellum" in model.lower() or "</assistant>" in vocabulary):
        return FAMILIES["mellum"]
    return FAMILIES[possible[0]] if possible else None


def _with_file_markers(family: FimFamily, vocabulary: Container[str], named: Mapping[str, str]) -> FimFamily:
    """Models that share the three markers differ in those for files."""
    if family.file_end and family.file_end in vocabulary:
        return family
    if family.file_start and family.file_start in vocabulary:
        repository = family.repository if family.repository and family.repository in vocabulary else None
        return replace(family, repository=repository)
    unmarked = replace(family, repository=None, file_start=None, file_end=None, path_in_prefix=True)
    if family.name == "starcoder" and "<filename>" in vocabulary:  # the first StarCoder, and Granite
        return replace(unmarked, file_start="<filename>", files_in_prefix=True)
    if file_start := named.get("file_start"):  # llama.cpp lays these out as Qwen's
        return replace(unmarked, repository=named.get("repository"), file_start=file_start, path_in_prefix=False)
    return replace(unmarked, files_in_prefix=True)
