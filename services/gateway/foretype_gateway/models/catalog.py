"""The models that this gateway is configured with, and the names by which clients ask for them."""

from collections.abc import Iterable

from foretype.keys.file import ApiKey
from foretype.model.spec import parse_models
from foretype.protocol.errors import Fault, RequestError, StartupError
from foretype.startup.settings import GatewaySettings
from foretype_gateway.models.model_names import ModelName, closest
from foretype_gateway.models.served_model import ServedModel
from foretype_gateway.validation import MAX_MODEL_CHARACTERS, check_size


class Catalog:
    def __init__(self, settings: GatewaySettings) -> None:
        specs = parse_models(settings.model, settings.adapter)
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

    def names_for(self, key: ApiKey | None) -> list[str]:
        return [name for name in self.models if key is None or key.may_use_model(name)]

    def resolve(self, asked: str, key: ApiKey | None = None, is_a_hint: bool = False) -> str:
        """A name or an alias as it was sent, or else another way to write just one of them.

        Where only one model is served, a hint means that one, unless it is the name of other workers' model.
        To a key, the models that it may not use are as if they were not served.
        """
        check_size("the length of model", len(asked), MAX_MODEL_CHARACTERS)
        if asked in self.models and (key is None or key.may_use_model(asked)):
            return asked
        names = self.names_for(key)
        if not names:
            raise RequestError(Fault.FORBIDDEN, "no model here is among the `models` of this key and its tenant")
        if not asked:
            return names[0]
        for spelling in (asked.lower(), asked.lower().removesuffix(":latest")):
            if self._aliases.get(spelling) in names:
                return self._aliases[spelling]
        if asked in self.served_by_workers and (key is None or key.may_use_model(asked)):
            raise _unknown(asked, "has workers, but this gateway's --model does not name it", names)
        if is_a_hint and len(names) == 1:
            return names[0]
        matches = closest(ModelName.parse(asked), [each for each in self._parsed if each[1] in names])
        if len(matches) > 1:
            raise _unknown(asked, "could be any of several", matches)
        if not matches:
            raise _unknown(asked, "is not served here", names)
        return matches[0]


def _unknown(asked: str, problem: str, names: Iterable[str]) -> RequestError:
    return RequestError(Fault.UNKNOWN_MODEL, f"model {asked[:100]!r} {problem}; choose from: {', '.join(names)}")
