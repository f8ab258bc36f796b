"""Follows which brackets, strings, comments, generics and tags are open, one word or symbol at a time.

Pygments and tree-sitter read a finished file. This goes on from any line, never looks ahead, and is cheap to copy.
"""

import re
from typing import NamedTuple

from foretype.text.syntax import Syntax

_DEEPEST = 48  # scopes. Further openers are ordinary symbols.
# Chinese and Japanese have no spaces, so each of their characters counts as a word. Combining marks belong to their
# word, as do the surrogates that stand for the bytes of an unfinished character.
LETTER = r"(?:[^\W\u3040-\u30ff\u3400-\u9fff]|[\u0300-\u036f\u0900-\u0dff\u0e31-\u0e4e\udc80-\udcff])"
_STRING_PREFIX = r"(?:[bfruBFRU]{1,2}|L|u8)"
# The start of a unit is itself a unit when the text ends there, so only the last one can change as text is added.
# Each has a greatest length, which bounds what is read again.
split_units = re.compile(
    rf"""
      [^\S\n]{{1,256}} | [\n()\[\]{{}}`]
    | {_STRING_PREFIX}(?=') | {LETTER}(?:{LETTER}|['’](?={LETTER}|\Z)){{0,255}}
    | \\(?:[uN]\{{[\w ]{{0,64}}\}}? | x[0-9a-fA-F]{{0,2}} | u[0-9a-fA-F]{{0,4}} | U[0-9a-fA-F]{{0,8}}
        | [0-7]{{1,3}} | [!-~])?
    | "(?:""|"\Z)? | '(?:''|'\Z)?
    | </[\w.:-]{{0,64}}>? | <!(?:--|-?\Z) | -{{1,64}}> | [=/]> | /\*(?:\*(?!/))? | \*{{1,64}}/ | \$\{{
    | [-+*%&|^!<>:]={{1,2}} | >
    | {"|".join(f"{re.escape(symbol)}{{1,256}}" for symbol in "!#$%&*+,-./:;<=?@^|~")} | .
    """,
    re.VERBOSE,
).findall
is_word = re.compile(LETTER).match
_is_string_prefix = re.compile(rf"{_STRING_PREFIX}|t|(?:u8|[uUL])R|c").fullmatch
_is_unfinished = re.compile(r"\\(?:[uN]\{[^}]*|x.?|u[^{]{0,3}|U.{0,7})?|</[^>]*").fullmatch
_tag_name = re.compile(r"</(\w*)").match

_BRACKETS = {"(": ")", "[": "]", "{": "}", "${": "}"}
COMMENTS = {"/*": "*/", "<!--": "-->"}
_VOID_ELEMENTS = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track", "wbr"}
_BEFORE_REGEX = {"(", ",", "=", ":", "!", "[", "&&", "||", "=>", "return"}
END_OF_LINE = "\n"  # closes a line comment
END_OF_TAG = "/>"  # stands for `>` as well, which is also what closes generics


class Scope(NamedTuple):
    closer: str
    literal: str = ""  # the closer of the string or comment that this is, or is in
    is_raw: bool = False


class Lexer:
    __slots__ = ("_is_spaced", "_literal_needs", "_previous", "is_midway", "scopes", "syntax")

    def __init__(self, syntax: Syntax, opener: str = "") -> None:
        """It begins at the start of a line, inside the string or comment that `opener` began."""
        self.syntax = syntax
        self.scopes: tuple[Scope, ...] = ()  # those that are open, outermost first
        self.is_midway = False  # the text ends in part of an escape, an entity or a closer
        self._previous = ""  # the last unit on this line that is not space
        self._is_spaced = False  # whether space has followed it
        self._literal_needs = ""  # the string or comment that was just opened is none, unless one of these is next
        if opener:
            self.take(opener)
            self.take("\n")

    def copy(self) -> "Lexer":
        other = Lexer(self.syntax)
        other.scopes, other.is_midway = self.scopes, self.is_midway
        other._previous, other._is_spaced, other._literal_needs = self._previous, self._is_spaced, self._literal_needs
        return other

    @property
    def literal(self) -> str:
        return self.scopes[-1].literal if self.scopes else ""

    def spans_lines(self, literal: str) -> bool:
        return literal in self.syntax.multiline or literal in ("*/", "-->", '"#', ')"')

    def take(self, unit: str) -> str:
        """Returns the closer that the unit is, if any, whether or not its opener was seen."""
        first = unit[0]
        if self._literal_needs:
            if first not in self._literal_needs:
                self.scopes = self.scopes[:-1]
            self._literal_needs = ""
        if first.isspace():
            self._take_space(unit)
            return ""
        closer = ""
        if first.isalnum() or first == "_":
            self.is_midway = False
            if self._previous in ("<", "'", "&") and not self._is_spaced:
                self._take_name(unit)
        else:
            self.is_midway = first in "\\<" and bool(_is_unfinished(unit))
            literal = self.literal
            closer = self._take_in_literal(unit, literal) if literal else self._take_in_code(unit)
        self._previous, self._is_spaced = unit, False
        return closer

    def _take_space(self, space: str) -> None:
        if space == "\n":
            while self.literal and not self.spans_lines(self.literal) and self._previous != "\\":
                self.scopes = self.scopes[:-1]
            self._previous = ""
        elif self._previous == "<":
            self._forget_generics(1)
        self._is_spaced, self.is_midway = True, False

    def _take_name(self, name: str) -> None:
        """A word that touches the symbol before it, and may show what that symbol was."""
        syntax, scopes = self.syntax, self.scopes
        if self._previous == "&":
            self.is_midway = syntax.entities and not self.literal
        elif self._previous == "<" and self._innermost == END_OF_TAG:
            self.scopes = scopes[:-1] if name[0].isdigit() else (*scopes[:-1], Scope(f"</{name}"), scopes[-1])
        elif self._previous == "'" and self.literal == "'" and syntax.lifetimes and syntax.names:
            self._literal_needs = "'"  # or else it was a lifetime or a label

    def _take_in_literal(self, unit: str, literal: str) -> str:
        scope = self.scopes[-1]
        if literal in ('"#', ')"'):
            ends = self._previous[-1:] + unit[0] == literal and not self._is_spaced
            self.is_midway |= unit == literal[0]
        elif unit[0] == "\\":
            ends = scope.is_raw and unit[1:] == literal
        else:
            ends = unit.endswith(literal) and scope.closer != "/]"  # in a regular expression's set
        if ends:
            while self.scopes and self.scopes[-1].closer != literal:
                self.scopes = self.scopes[:-1]
            self.scopes = self.scopes[:-1]
            return literal
        if unit == "${" and literal == "`" and not scope.is_raw:
            self._open(Scope("}"))
        elif unit in _BRACKETS:
            # Brackets in text pair with each other, and never with those outside it. So their closers are marked.
            self._open(Scope(literal + _BRACKETS[unit], literal, scope.is_raw))
        elif unit in ")]}":
            if scope.closer == literal + unit:
                self.scopes = self.scopes[:-1]
            return literal + unit
        return ""

    def _take_in_code(self, unit: str) -> str:
        if unit in _BRACKETS:
            self._open(Scope(_BRACKETS[unit]))
        elif unit in ")]}":
            return self._close(unit)
        elif unit in (";", "&&", "||") and unit not in self.syntax.line_comments:
            self._forget_generics(_DEEPEST)
        elif unit[0] in "\"'`":
            self._take_quote(unit)
        elif unit[-1] == ">" or unit == "<":
            return self._take_angle(unit)
        elif unit[0] in "/#-;<":
            self._take_comment_or_regex(unit)
        elif unit == "&":
            self.is_midway = self.syntax.entities
        return ""

    def _take_quote(self, quote: str) -> None:
        syntax, touching = self.syntax, "" if self._is_spaced else self._previous
        if quote not in syntax.quotes and quote not in syntax.multiline:
            return
        if quote in "\"'" and is_word(touching) and not _is_string_prefix(touching):  # as in `users'` and `5"`
            return
        if quote == "'" and syntax.lifetimes and (touching in ("&", "<") or self._innermost == ">"):
            return
        if quote == '"' and syntax.generics and (touching == "#" or touching.endswith("R")):
            quote = '"#' if touching == "#" else ')"'  # the raw strings of Rust and C++
        is_raw = quote in syntax.raw or touching == "@" or (touching in ("r", "br") and '"' in syntax.multiline)
        self._open(Scope(quote, quote, is_raw))

    def _take_angle(self, unit: str) -> str:
        syntax, innermost = self.syntax, self._innermost
        if unit == "<":
            follows_name = not self._is_spaced and (is_word(self._previous) or self._previous == "::")
            if syntax.tags and not (syntax.generics and follows_name and not innermost.startswith("</")):
                self._open(Scope(END_OF_TAG))
            elif syntax.generics:
                self._open(Scope(">"))
        elif syntax.tags and (name := _tag_name(unit)):
            return self._close(name[0])
        elif innermost == END_OF_TAG and unit in (">", "/>"):
            self.scopes = self.scopes[:-1]
            element = self._innermost
            if element.startswith("</") and (unit == "/>" or element[2:] in _VOID_ELEMENTS):
                self.scopes = self.scopes[:-1]
            return END_OF_TAG
        elif unit == ">" and innermost == ">":
            self.scopes = self.scopes[:-1]
            return unit
        elif unit in (">", "/>") and not self.scopes and (syntax.generics or syntax.tags):
            return unit if unit == "/>" or not self._is_spaced else ""
        return ""

    def _take_comment_or_regex(self, unit: str) -> None:
        syntax = self.syntax
        if (opener := unit.replace("**", "*")) in COMMENTS and opener in syntax.multiline:
            self._open(Scope(COMMENTS[opener], COMMENTS[opener]))
        elif unit.startswith(syntax.line_comments):
            # Not in an address or `$#`. In an unknown language, not what may be Python's division.
            is_apart = self._is_spaced or not self._previous or (unit[0] != "#" and self._previous != ":")
            if is_apart and (syntax.names or unit == "#" or self._innermost not in (")", "]")):
                self._open(Scope(END_OF_LINE, END_OF_LINE))
                if unit == "#" and not syntax.names and self.literal:  # unlike `#include`, `#[test]` and `#fff`
                    self._literal_needs = " \t\n"
        elif unit == "/" and syntax.regexes and self._previous in _BEFORE_REGEX:
            self._open(Scope("/", "/"))

    @property
    def _innermost(self) -> str:
        return self.scopes[-1].closer if self.scopes else ""

    def _open(self, scope: Scope) -> None:
        if len(self.scopes) < _DEEPEST:
            self.scopes += (scope,)

    def _close(self, closer: str) -> str:
        """What is open inside it ends too, such as an element with no closing tag. A bracket passes no other."""
        for depth in reversed(range(len(self.scopes))):
            if self.scopes[depth].closer == closer:
                self.scopes = self.scopes[:depth]
                break
            if self.scopes[depth].closer in ")]}" and closer in ")]}":
                break
        return closer

    def _forget_generics(self, most: int) -> None:
        """What follows a `<` has shown it to be a comparison."""
        for _ in range(most):
            if self._innermost != ">" and not (self._innermost == END_OF_TAG and self._previous == "<"):
                return
            self.scopes = self.scopes[:-1]
