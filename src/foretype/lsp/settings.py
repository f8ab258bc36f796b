"""The language server's settings: variables, then flags, then the editor's initialization options."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic.alias_generators import to_snake

from foretype.protocol.errors import StartupError
from foretype.startup.network import read_ca
from foretype.startup.settings import Settings

DEFAULT_MIN_CONFIDENCE = 0.3
_COPILOTS_OPTIONS = ("editorInfo", "editorPluginInfo")  # its plug-ins send these to any server


class LspSettings(Settings):
    address: str = Field("127.0.0.1:50051", min_length=1, description="The gateway's gRPC address.")
    api_key: SecretStr | None = Field(None, description="Prefer the variable, as other users can see flags.")
    tls: bool = Field(False, description="Connect with TLS.")
    tls_ca: Path | None = Field(None, description="Connect with TLS, trusting this CA.")
    model: str = Field("", max_length=1024, description="Default: the gateway's first.")
    min_confidence: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Cut a suggestion where its probability falls below this. "
        f"Default: the key's setting, or else the gateway's, or else {DEFAULT_MIN_CONFIDENCE}.",
    )
    answer_within_ms: int | None = Field(
        None,
        ge=0,
        le=60_000,
        description="The time to aim for; 0 is off. Default: the key's setting, or else the gateway's, or else 250.",
    )
    workspace: bool | None = Field(
        None,
        description="Suggest from recent edits and other files too. Off, only the file in use is sent. "
        "Default: the key's setting, or else the gateway's, or else on.",
    )
    unopened_files: bool = Field(True, description="Send the project's nearest files too, though they are not open.")
    menu: bool | None = Field(
        None, description="Offer suggestions in the completion menu. Default: if the editor shows none inline."
    )

    @field_validator("api_key")
    @classmethod
    def _fits_in_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        text = key.get_secret_value().strip() if key else ""
        if not (text.isascii() and text.isprintable()):
            raise ValueError("it has characters that no key has")
        return SecretStr(text) if text else None

    def with_options(self, options: Any) -> Self:
        """An unknown name is an error, since a misspelt `tls` would send the code in the clear."""
        if not isinstance(options or {}, dict):
            raise StartupError("the initialization options must be an object")
        given = {
            to_snake(name): value
            for name, value in (options or {}).items()
            if name not in _COPILOTS_OPTIONS and value not in (None, "")
        }
        known = type(self).model_fields
        if unknown := given.keys() - known.keys():
            raise StartupError(f"{min(unknown)[:40]!r} is not an option; those are {', '.join(known)}")
        try:
            return type(self)(**self.model_dump(exclude_unset=True) | given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise StartupError(f"the option {problem['loc'][0]}: {problem['msg']}") from None

    def trust(self) -> bool | bytes:
        """The client's `tls` argument."""
        return read_ca(self.tls_ca, "tls_ca") if self.tls_ca else self.tls
