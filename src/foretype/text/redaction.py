"""Takes the secrets out of a file before it is used for a suggestion in another. The patterns are detect-secrets'.

Only the library's patterns are run. Its own scan would also ask each provider whether a secret is valid.
"""

import re
from itertools import pairwise

from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
from detect_secrets.plugins import keyword
from detect_secrets.plugins.base import RegexBasedDetector
from detect_secrets.plugins.high_entropy_strings import Base64HighEntropyString, HexHighEntropyString
from detect_secrets.plugins.ip_public import IPPublicDetector
from detect_secrets.util.filetype import determine_file_type

from foretype.text.comments import SNIPPET_HEADER
from foretype.text.secret_files import holds_private_key, secret_name_of

REDACTION_COST = 16  # a character takes at least this many times as long as it does to parse or hash
# Some patterns take cubic time, so a suspect line is left out unchecked if it is beyond any of these.
_LONGEST_LINE = 400
_MOST_SUSPECT_WORDS = 8
_LONG_WORD = re.compile(r"\b\w{80}")

_DETECTORS: dict[str, type] = get_mapping_from_secret_type_to_class()
_PROVIDERS_PATTERNS = [
    pattern
    for detector in _DETECTORS.values()
    if issubclass(detector, RegexBasedDetector) and detector is not IPPublicDetector  # an address is no secret
    for pattern in detector().denylist
]
_RANDOM_STRINGS = [
    (re.compile(r"[A-Za-z0-9+/_-]{20,}"), Base64HighEntropyString()),
    (re.compile(r"[0-9A-Fa-f]{20,}"), HexHighEntropyString()),
]
_COMMENT_SIGN = re.compile("^(?:#|//|--) ?")
_SHELL_VARIABLE = re.compile(r"\W*(?:export )?[A-Z][A-Z0-9_]*=\S")

# The patterns take some 50 µs a line together, so they are tried only where one of these is found.
_SUSPECT_WORDS = re.compile("key|pass|pwd|secret|token|contrase|://|xox|akia|asia")
_LONG_RUN_WITH_A_DIGIT = re.compile(r"\d(?:[\w+/-]{7}|(?<=[\w+/-]{8}))")


def without_secrets(path: str, text: str) -> str:
    """Without each line that seems to hold one. Of a file of secrets, or one with a private key, nothing is left."""
    if secret_name_of(path.replace("\\", "/")) or holds_private_key(text):
        return ""
    by_keyword = keyword.REGEX_BY_FILETYPE.get(determine_file_type(path), {})
    patterns = [*_PROVIDERS_PATTERNS, *keyword.QUOTES_REQUIRED_DENYLIST_REGEX_TO_GROUP, *by_keyword]
    return "\n".join([line for line in text.split("\n") if not (_is_suspect(line) and _holds_secret(line, patterns))])


def with_secrets_blanked(snippets: str) -> str:
    """For `pasted_snippets`. Every line keeps its length, so that offsets into the prefix still hold."""
    starts = [0, *(header.start() for header in SNIPPET_HEADER.finditer(snippets)), len(snippets)]
    return "".join(_blanked(snippets[start:end]) for start, end in pairwise(starts))


def _blanked(snippet: str) -> str:
    header = SNIPPET_HEADER.match(snippet)
    lines = snippet.split("\n")
    texts = [_COMMENT_SIGN.sub("", line) for line in lines]
    kept = set(without_secrets(header[1].strip() if header else "", "\n".join(texts)).split("\n"))
    return "\n".join(
        line if text in kept else line.removesuffix(text) + re.sub("[^\r]", " ", text)
        for line, text in zip(lines, texts, strict=True)
    )


def _is_suspect(line: str) -> bool:
    return bool(_SUSPECT_WORDS.search(line.lower()) or _LONG_RUN_WITH_A_DIGIT.search(line))


def _holds_secret(line: str, patterns: list[re.Pattern[str]]) -> bool:
    if len(line) > _LONGEST_LINE or len(_SUSPECT_WORDS.findall(line.lower())) > _MOST_SUSPECT_WORDS:
        return True
    if _LONG_WORD.search(line) or any(pattern.search(line) for pattern in patterns):
        return True
    if _SHELL_VARIABLE.match(line) and keyword.FOLLOWED_BY_EQUAL_SIGNS_REGEX.search(line):  # it needs no quotes
        return True
    return any(
        detector.calculate_shannon_entropy(run) > detector.entropy_limit
        for runs, detector in _RANDOM_STRINGS
        for run in runs.findall(line)
    )
