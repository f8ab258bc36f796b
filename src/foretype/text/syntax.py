"""What the lexer must know of each language, and how a request names one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Syntax:
    names: str  # the language ids of LSP and Tabby, and the extensions of files
    line_comments: tuple[str, ...] = ()
    multiline: tuple[str, ...] = ()  # the openers of the strings and comments that may span lines
    quotes: tuple[str, ...] = ('"', "'")  # of the strings that end with their line
    raw: tuple[str, ...] = ()  # the quotes inside which a backslash is an ordinary character
    generics: bool = False
    tags: bool = False
    entities: bool = False  # such as `&amp;`
    regexes: bool = False  # written between slashes
    lifetimes: bool = False  # an apostrophe may begin a name, as in Rust's `&'a str`
    semicolons: bool = False  # end its statements


TRIPLE_QUOTES = ('"""', "'''")
_BLOCK, _SLASHES = ("/*",), ("//",)

# The first is for a language that is not named or not known. It takes whatever the text seems to use.
SYNTAXES = {
    "": Syntax(
        "", ("//", "#"), (*TRIPLE_QUOTES, "/*", "<!--", "`"), generics=True, tags=True, regexes=True, lifetimes=True
    ),
    "c": Syntax(
        "c h cpp cc cxx hpp hh cu cuda cuda-cpp objective-c objective-cpp mm java csharp cs kotlin kt kts scala swift "
        "dart groovy gradle proto solidity sol zig",
        _SLASHES,
        (*TRIPLE_QUOTES, "/*"),
        generics=True,
        semicolons=True,
    ),
    "css": Syntax("css scss less", (), _BLOCK, semicolons=True),
    "go": Syntax("go", _SLASHES, ("/*", "`"), raw=("`",)),
    "javascript": Syntax(
        "javascript js mjs cjs javascriptreact jsx typescript ts mts cts typescriptreact tsx",
        _SLASHES,
        ("/*", "`"),
        generics=True,
        tags=True,
        regexes=True,
        semicolons=True,
    ),
    "lisp": Syntax("lisp clojure clj scheme scm racket rkt elisp el", (";",), quotes=('"',)),
    "lua": Syntax("lua", ("--",)),
    # With the comments and strings of the scripts and styles in a page.
    "markup": Syntax(
        "html htm xhtml xml xsl svg vue svelte astro", _SLASHES, ("<!--", "/*", "`"), tags=True, entities=True
    ),
    "prose": Syntax("markdown md plaintext text txt restructuredtext rst", (), ("<!--",), ('"', "`"), tags=True),
    "python": Syntax("python py pyi starlark bzl toml elixir ex exs julia jl", ("#",), TRIPLE_QUOTES),
    "ruby": Syntax("ruby rb perl pl r", ("#",), quotes=('"', "'", "`"), regexes=True),
    "rust": Syntax("rust rs", _SLASHES, ("/*", '"'), generics=True, lifetimes=True, semicolons=True),
    "shell": Syntax(
        "shellscript shell sh bash zsh yaml yml dockerfile makefile", ("#",), quotes=('"', "'", "`"), raw=("'",)
    ),
    "sql": Syntax("sql", ("--",), _BLOCK, ('"', "'", "`"), raw=('"', "'"), semicolons=True),
}
_BY_NAME = {name: key for key, syntax in SYNTAXES.items() for name in syntax.names.split()}
_LONGEST_NAME = max(map(len, _BY_NAME))


def syntax_of(language: str, path: str) -> str:
    """A key of SYNTAXES."""
    extension = path[-_LONGEST_NAME - 1 :].rpartition(".")[2] if "." in path[-_LONGEST_NAME - 1 :] else ""
    return _BY_NAME.get(language[: _LONGEST_NAME + 1].lower()) or _BY_NAME.get(extension.lower(), "")
