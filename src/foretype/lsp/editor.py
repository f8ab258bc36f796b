"""What an editor has said of itself, and where editors are known to differ from the protocol."""

from dataclasses import dataclass
from typing import Self

from lsprotocol import types

from foretype.text.document import PositionUnit

_UNITS: dict[str, PositionUnit] = {"utf-8": "utf-8", "utf-16": "utf-16", "utf-32": "code-points"}
_BREAK_ONLY_AT_LF = ("neovim", "helix", "eglot", "emacs")


@dataclass(frozen=True)
class Editor:
    unit: PositionUnit
    shows_inline: bool
    only_lf: bool  # a stray CR ends no line
    adds_cr_itself: bool  # to each LF of a suggestion, in a file that has CRLF

    @classmethod
    def of(cls, params: types.InitializeParams, encoding: str | None) -> Self:
        name = params.client_info.name.lower() if params.client_info else ""
        abilities = params.capabilities.text_document
        return cls(
            unit=_UNITS[encoding or "utf-16"],
            shows_inline=abilities is not None and abilities.inline_completion is not None,
            only_lf=name in _BREAK_ONLY_AT_LF,
            adds_cr_itself=name == "neovim",
        )
