"""An adapter's files, in a folder or on the hub, and the base that they name."""

import json
from functools import cached_property, partial
from pathlib import Path

from foretype.model import hub
from foretype.model.adapters.changes import list_changes
from foretype.model.adapters.header import Array, read_header
from foretype.model.adapters.options import parse_options
from foretype.model.location import ADAPTER_CONFIG, ADAPTER_PICKLE, ADAPTER_WEIGHTS, Location, file_version
from foretype.protocol.errors import StartupError


class Adapter:
    """Opening one reads its config and its list of tensors, and fetches no weights."""

    def __init__(self, source: str, location: Location) -> None:
        self.source, self.location = source, location
        if ADAPTER_CONFIG not in location.names:
            raise StartupError(f"{source} has no {ADAPTER_CONFIG}, which a PEFT adapter needs")
        try:
            if not location.repository and ADAPTER_WEIGHTS in location.names:
                _ = self.versions  # taken now, because the config and the header are read from those same files
            self.config_bytes = (location.folder / ADAPTER_CONFIG).read_bytes()
            raw = json.loads(self.config_bytes)
            if not isinstance(raw, dict):
                raise ValueError("it must hold a JSON object")
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {ADAPTER_CONFIG} of {source}: {error}") from None
        self.options = parse_options(source, raw)
        self.changes = list_changes(source, self.options, self._read_header())

    @cached_property
    def weight_file(self) -> Path:
        path = self.location.folder / ADAPTER_WEIGHTS
        if self.location.repository and not path.exists():
            hub.download(self.location.repository, self.location.folder.name, [ADAPTER_WEIGHTS])
        return path.resolve()

    @cached_property
    def versions(self) -> dict[Path, str]:
        return {path: file_version(path) for path in (self.location.folder / ADAPTER_CONFIG, self.weight_file)}

    def named_base(self) -> str:
        """A relative path counts from the working folder, as in PEFT, or else from the adapter's or the one above."""
        name = self.options.base_model_name_or_path
        if not name:
            raise StartupError(f"its {ADAPTER_CONFIG} has no base_model_name_or_path")
        if not (self.location.repository or Path(name).exists()):
            own = self.location.folder.resolve()
            for path in (own / name, own.parent / name):
                if path.exists() and path.resolve() != own:
                    return str(path.resolve())
        return name

    def check_awq_base(self, base: str) -> None:
        """AWQ rescales each matrix's inputs, so changes that were learned on the floats would give wrong text."""
        named = self.options.base_model_name_or_path and self.named_base()
        if not (named and ("awq" in Path(named).name.lower() or Path(named).resolve() == Path(base).resolve())):
            raise StartupError(
                f"{base} is quantized with AWQ, which suits only an adapter that was trained on it, and {self.source} "
                f"names {named or 'no base'}; serve it on the base that it was trained on, or if that is this one, "
                f"say so in base_model_name_or_path of its {ADAPTER_CONFIG}"
            )

    def _read_header(self) -> list[Array]:
        location, path = self.location, self.location.folder / ADAPTER_WEIGHTS
        if ADAPTER_WEIGHTS not in location.names:
            pickled = (
                f", and its {ADAPTER_PICKLE} is a pickle, which can run code and is never read; "
                "load it with PEFT, and save it again with save_pretrained"
            )
            raise StartupError(
                f"the adapter {self.source} has no {ADAPTER_WEIGHTS}{pickled * (ADAPTER_PICKLE in location.names)}"
            )
        if (listing := location.listing) and not path.exists():
            return read_header(self.source, partial(_fetch, listing), listing.sizes[ADAPTER_WEIGHTS])
        try:
            return read_header(self.source, partial(_read, path), path.stat().st_size)
        except OSError as error:
            raise StartupError(f"cannot read {ADAPTER_WEIGHTS} of {self.source}: {error}") from None


def _read(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)


def _fetch(listing: hub.Listing, start: int, size: int) -> bytes:
    key = listing.repository, listing.commit, ADAPTER_WEIGHTS, f"{start}+{size}"
    return hub.remembered(key, lambda: hub.fetch_range(listing, ADAPTER_WEIGHTS, start, size))
