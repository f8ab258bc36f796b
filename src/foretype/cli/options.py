"""Turns a settings class into a command's flags, so that each setting is declared once."""

import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from foretype.startup.catalog import COMMON, GROUP_OF, default_of
from foretype.startup.loading import load
from foretype.startup.settings import ServiceSettings, Settings
from foretype.startup.variables import CONFIG_VARIABLE

_Command = Callable[..., None]

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class PriorityName(StrEnum):
    INTERACTIVE = "interactive"
    STANDARD = "standard"
    BATCH = "batch"


class Given(NamedTuple):
    flags: dict[str, Any]
    config: Path | None


def with_settings(kind: type[Settings], only: tuple[str, ...] = ()) -> Callable[[_Command], _Command]:
    """The decorated command gets the settings as its first argument, and keeps its other parameters."""
    return with_flags(kind, only, lambda given: load(kind, given.flags, given.config).settings)


def with_flags(
    kind: type[Settings], only: tuple[str, ...] = (), convert: Callable[[Given], object] = lambda given: given
) -> Callable[[_Command], _Command]:
    """The same for a command that loads the settings itself: its first argument is what was given."""

    def decorate(command: _Command) -> _Command:
        panels = _panels(kind, only)

        def run(config: Path | None = None, **arguments: Any) -> None:
            flags = {name: value for name in panels if (value := arguments.pop(name)) is not None}
            command(convert(Given(flags, config)), **arguments)

        parameters = list(inspect.signature(command).parameters.values())[1:]
        if issubclass(kind, ServiceSettings):
            parameters.append(_config_flag())
        parameters += [_flag(name, kind.model_fields[name], panel) for name, panel in panels.items()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate


def _panels(kind: type[Settings], only: tuple[str, ...]) -> dict[str, str | None]:
    """The flags in the order of --help, each with the title of its panel. The first panel has None."""
    names = [name for name in kind.model_fields if not only or name in only]
    if only or not issubclass(kind, ServiceSettings):
        return dict.fromkeys(names)
    first = COMMON[kind] + [name for name in names if name not in GROUP_OF]
    rest = {name: title for name, title in GROUP_OF.items() if name in names and name not in first}
    return dict.fromkeys(first) | rest


def _config_flag() -> inspect.Parameter:
    text = "A TOML file of settings, named as these flags are. Flags and FORETYPE_* variables override it."
    option = typer.Option(
        None, envvar=CONFIG_VARIABLE, show_envvar=False, readable=False, metavar="FILE", help=text, show_default=False
    )
    return inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=option, annotation=Path | None)


def _flag(name: str, field: FieldInfo, panel: str | None) -> inspect.Parameter:
    types = get_args(field.annotation) or (field.annotation,)
    kind = next((each for each in (bool, int, float, Path) if each in types), str)
    # In the text, as a column for them would leave the text no room.
    choices = f" One of: {', '.join(types)}." if get_origin(field.annotation) is Literal else ""
    default = f" Default: {default_of(field)}." if default_of(field) else ""
    text = f"{field.description}{choices}{default}".replace("[", r"\[")  # not markup
    option = typer.Option(None, help=text, show_default=False, rich_help_panel=panel)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None)
