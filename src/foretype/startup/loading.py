"""Combines flags, variables and the config file into settings, in that order of precedence."""

from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import ValidationError

from foretype.protocol.errors import StartupError
from foretype.startup.catalog import flag_of
from foretype.startup.config_file import read_config
from foretype.startup.settings import Settings
from foretype.startup.variables import given_variables

Source = Literal["flag", "variable", "file"]
_SomeSettings = TypeVar("_SomeSettings", bound=Settings)

# Two ways to say one thing. A flag or a variable for either replaces what the file has for both.
_ALTERNATIVES = ({"redis_password", "redis_password_file"}, {"redis_url", "redis_port"})


class Loaded(NamedTuple, Generic[_SomeSettings]):
    settings: _SomeSettings
    sources: dict[str, Source]  # of the settings that were given


def load(kind: type[_SomeSettings], flags: dict[str, Any], config: Path | None = None) -> Loaded[_SomeSettings]:
    sources: dict[str, Source] = {name: "variable" for name in given_variables() if name in kind.model_fields}
    sources |= dict.fromkeys(flags, "flag")
    replaced = set(sources).union(*(pair for pair in _ALTERNATIVES if not pair.isdisjoint(sources)))
    in_file = read_config(config) if config else {}
    from_file = {name: value for name, value in in_file.items() if name in kind.model_fields and name not in replaced}
    sources |= dict.fromkeys(from_file, "file")
    try:
        return Loaded(kind(**from_file, **flags), sources)
    except ValidationError as error:  # read_config has checked the file's values
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        variable = kind.model_config["env_prefix"] + name.upper()
        raise StartupError(f"{flag_of(name)} ({variable}): {problem['msg']}") from None
