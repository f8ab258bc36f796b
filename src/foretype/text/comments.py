"""How a line is commented out, by a file's extension or an editor's name for its language."""

import re

_LANGUAGES = {
    "# {}": "py pyi python sh bash zsh shellscript rb ruby pl pm perl r jl julia ex exs elixir nim nix tf terraform "
    "ps1 powershell yaml yml toml cmake make makefile dockerfile",
    "// {}": "c h cc cpp cxx hpp hh cu cuda m mm objective-c cs csharp java kt kts kotlin scala groovy gradle go rs "
    "rust swift dart zig php js jsx mjs cjs javascript javascriptreact ts tsx mts typescript typescriptreact json "
    "jsonc proto sol solidity v sv verilog fs fsharp scss less",
    "-- {}": "sql lua hs haskell elm ada vhd vhdl",
    "; {}": "lisp el clj cljs clojure scm scheme rkt racket asm ini",
    "% {}": "tex latex erl erlang matlab",
    "! {}": "f90 fortran",
    '" {}': "vim",
    "/* {} */": "css",
    "(* {} *)": "ml mli ocaml",
    "<!-- {} -->": "html htm xml svg vue svelte md markdown",
}
_FORMS = {name: form for form, names in _LANGUAGES.items() for name in names.split()}
_MOST_LINES = 512
SNIPPET_HEADER = re.compile(r"^(?:#|//|--) Path: (.*)", re.MULTILINE)
_LEADING_COMMENTS = re.compile(r"\n?(#|//|--).*+\n(?:\1.*+\n)*+")


def comment_form(path_or_language: str) -> str | None:
    """A format string for the comment's text, or None for a language that is not listed."""
    return _FORMS.get(path_or_language.rpartition("/")[2].rpartition(".")[2].lower())


def pasted_snippets(prefix: str) -> str:
    """The start of the prefix, if that is parts of other files which Continue has put there as comments."""
    comments = _LEADING_COMMENTS.match(prefix)
    return comments[0] if comments and " Path: " in comments[0] else ""


def path_in_comments(prefix: str) -> str:
    """The path that Continue puts above a file, in a comment of its own after any snippets, which are comments too."""
    for line in prefix.removeprefix("\n").split("\n", _MOST_LINES)[:_MOST_LINES]:
        sign, _, path = line.partition(" ")
        if sign not in ("#", "//", "--"):
            break
        if " " not in path and "." in path and comment_form(path) == sign + " {}":
            return path
    return ""
