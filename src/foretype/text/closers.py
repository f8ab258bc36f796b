"""Works out which of the brackets, quotes and tags that are open at the cursor the file goes on to close."""

import re

from foretype.protocol.request import Fit
from foretype.text.lexer import END_OF_LINE, END_OF_TAG, Lexer, is_word, split_units

starts_with_closer = re.compile(r"\s*(?:[)\]}]|</)").match
_LEADING_CLOSERS = re.compile(r"(?:[\s)\]}]|</[\w.:-]*>)*")


def indentation(line: str) -> int:
    line = line.expandtabs(4)
    return len(line) - len(line.lstrip())


class Closers:
    """The closers that follow the cursor, on its own line or else at the start of the next."""

    def __init__(self, fit: Fit, at_cursor: Lexer) -> None:
        typed, scopes = fit.before.rpartition("\n")[2], at_cursor.scopes
        deeper = indentation(fit.line_below) - indentation(typed) if fit.line_below else -1
        self.literal = ""  # the closer of the string or comment in which they begin
        if fit.rest_of_line:
            self.literal, closers = _closers_in(fit.rest_of_line, at_cursor)
        else:
            leading = _LEADING_CLOSERS.match(fit.line_below)
            closers = _closers_in(leading[0], Lexer(at_cursor.syntax))[1] if leading and leading[0].strip() else []
        # Where closers are too few, the missing ones are the innermost, unless the statement goes on below.
        goes_on = deeper > 0 and not fit.rest_of_line.endswith(("{", ":", ">"))
        depths = list(range(len(scopes)) if fit.rest_of_line or deeper == 0 else ())
        (depths if goes_on else closers).reverse()

        self.depth = 0  # how many scopes must stay open, so that they have something to close
        self.unmatched: list[str] = []  # their openers are on earlier lines, or are for the suggestion to bring
        for closer in closers:
            kinds = (">", END_OF_TAG) if closer in (">", END_OF_TAG) else (closer,)
            index = next((index for index, depth in enumerate(depths) if scopes[depth].closer in kinds), None)
            if index is None:
                self.unmatched.append(closer)
            else:
                self.depth = max(self.depth, depths[index] + 1)
                del depths[: index + 1]

    def are_repeated_by(self, closer: str, depth_before: int, depth_after: int) -> bool:
        return depth_after < self.depth if depth_after < depth_before else closer in self.unmatched


def overwritten(fit: Fit, at_cursor: Lexer, closers: Closers) -> tuple[int | None, bool]:
    """Tabby's plug-ins hide the rest of a line that has only symbols, and put the suggestion in its place.

    Returns the depth down to which a suggestion must close scopes, if it must, and whether it must finish the line.
    """
    above, _, typed = fit.before.rpartition("\n")
    below = indentation(fit.line_below) - indentation(typed) if fit.line_below and typed.strip() else 0
    # Where a body follows, what was hidden may be any symbols, such as `) {` or `:`.
    must_finish = below > 0 or _may_end_in_separator(above, fit.line_below, at_cursor)
    inherited = int(bool(fit.opened_above) and at_cursor.scopes[:1] == Lexer(at_cursor.syntax, fit.opened_above).scopes)
    for depth, scope in enumerate(at_cursor.scopes):
        if depth < max(closers.depth, inherited) or scope.closer.startswith("</") or scope.closer == END_OF_LINE:
            continue
        if scope.literal and scope.closer != scope.literal:  # a bracket in text need not be one of a pair
            return None, True
        if scope.closer != fit.closed_below and (below <= 0 or scope.literal):
            return depth, must_finish
    return None, must_finish


def _may_end_in_separator(above: str, below: str, at_cursor: Lexer) -> bool:
    """Whether the cursor's line may have a hidden `;` or `,`, by its language or by its neighbours."""
    if at_cursor.literal == END_OF_LINE:
        return False
    is_among_such = above.rstrip().endswith((";", ",", "(", "[", "{")) or below.endswith((";", ","))
    return at_cursor.syntax.semicolons or is_among_such


def _closers_in(text: str, at_cursor: Lexer) -> tuple[str, list[str]]:
    """The string or comment in which the text begins, and the closers whose openers it lacks, innermost first."""
    units = split_units(text.lstrip() + "\0")
    literal = at_cursor.literal
    for begins_inside in (True, False) if literal else (False,):
        lexer, closers = Lexer(at_cursor.syntax), []
        if begins_inside:
            lexer.scopes = (at_cursor.scopes[-1]._replace(closer=literal),)
        floor = len(lexer.scopes)
        for unit in units:
            depth = len(lexer.scopes)
            closer = lexer.take(unit)
            is_unmatched = len(lexer.scopes) == depth and not (lexer.literal and depth > floor)
            if closer and (is_unmatched or len(lexer.scopes) < floor):
                closers.append(closer)
                floor = min(floor, len(lexer.scopes))
        # A string that the line does not close is for the suggestion to close, and the text is then code.
        goes_on = literal == END_OF_LINE or (lexer.spans_lines(literal) and any(map(is_word, units)))
        if begins_inside and (not floor or goes_on):
            return literal, closers
    return "", closers
