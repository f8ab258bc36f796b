"""The models that this gateway is configured with, and the names by which clients ask for them."""

from collections.abc import Iterable

from foretype.model.spec import parse_model, split_models
from foretype.protocol.errors import Fault, RequestError, StartupError
from foretype.startup.settings import GatewaySettings
from foretype_gateway.models.model_names import ModelName, closest
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.validation import MAX_MODEL_CHARACTERS, check_size


class Catalog:
    def __init__(self, settings: GatewaySettings) -> None:
        specs = [parse_model(text) for text in split_models(settings.model)]
        # A name has several entries while it moves to weights with another tokenizer.
        self.models: dict[str, list[ServedModel]] = {}
        for spec in specs:
            self.models.setdefault(spec.name, []).append(ServedModel(spec, settings.fim))
        if not specs:
            raise StartupError("--model is empty; give a hub name, a folder or a GGUF file")
        self.served_by_workers: set[str] = set()  # the names in their heartbeats, which may not be among `models`
        self._aliases = {name.lower(): name for name in self.models}
        for entry in filter(str.strip, settings.alias.split(",")):
            alias, _, name = (part.strip() for part in entry.partition("="))
            if name and name not in self.models:
                raise StartupError(f"--alias {entry} names no served model; those are: {', '.join(self.models)}")
            self._aliases[alias.lower()] = name or specs[0].name
        self._parsed = [(ModelName.parse(name), name) for name in self.models]
        self._parsed += [(ModelName.parse(alias, is_alias=True), name) for alias, name in self._aliases.items()]

    def resolve(self, asked: str, is_a_hint: bool = False) -> str:
        """A name or an alias as it was sent, or else another way to write just one of them.

        Where only one model is served, a hint means that one, unless it is the name of other workers' model.
        """
        check_size("the length of model", len(asked), MAX_MODEL_CHARACTERS)
        if not asked:
            return next(iter(self.models))
        if asked in self.models:
            return asked
        for spelling in (asked.lower(), asked.lower().removesuffix(":latest")):
            if spelling in self._aliases:
                return self._aliases[spelling]
        if asked in self.served_by_workers:
            raise _unknown(asked, "has workers, but this gateway's --model does not name it", self.models)
        if is_a_hint and len(self.models) == 1:
            return next(iter(self.models))
        matches = closest(ModelName.parse(asked), self._parsed)
        if len(matches) > 1:
            raise _unknown(asked, "could be any of several", matches)
        if not matches:
            raise _unknown(asked, "is not served here", self.models)
        return matches[0]


def _unknown(asked: str, problem: str, names: Iterable[str]) -> RequestError:
    return RequestError(Fault.UNKNOWN_MODEL, f"model {asked[:100]!r} {problem}; choose from: {', '.join(names)}")
