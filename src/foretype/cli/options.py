"""Turns a settings class into a command's flags, so that each setting is declared once."""

import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from foretype.protocol.errors import StartupError
from foretype.startup.settings import Settings

_SomeSettings = TypeVar("_SomeSettings", bound=Settings)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class PriorityName(StrEnum):
    INTERACTIVE = "interactive"
    STANDARD = "standard"
    BATCH = "batch"


def with_settings(
    kind: type[Settings], only: tuple[str, ...] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The decorated command gets the settings as its first argument, and keeps its other parameters."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        fields = {name: field for name, field in kind.model_fields.items() if not only or name in only}

        def run(**arguments: Any) -> None:
            flags = {name: value for name in fields if (value := arguments.pop(name)) is not None}
            command(load(kind, **flags), **arguments)

        own = list(inspect.signature(command).parameters.values())[1:]
        parameters = own + [_flag(name, field) for name, field in fields.items()]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate


def load(kind: type[_SomeSettings], **flags: Any) -> _SomeSettings:
    try:
        return kind(**flags)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        variable = kind.model_config["env_prefix"] + name.upper()
        raise StartupError(f"--{name.replace('_', '-')} ({variable}): {problem['msg']}") from None


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    types = get_args(field.annotation) or (field.annotation,)
    kind = next((each for each in (bool, int, float, Path) if each in types), str)
    choices = "|".join(types) if get_origin(field.annotation) is Literal else None
    default = "" if field.default_factory or field.default in (None, "") else f" Default: {field.default}."
    text = f"{field.description}{default}".replace("[", r"\[")  # not markup
    option = typer.Option(None, help=text, metavar=choices, show_default=False)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind | None)
