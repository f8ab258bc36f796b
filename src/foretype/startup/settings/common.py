"""The settings that several services have."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from foretype.model.spec import DEFAULT_MODEL
from foretype.protocol.errors import StartupError
from foretype.startup.variables import PREFIX, is_from_kubernetes

DEFAULT_REDIS_URL = "redis://127.0.0.1:6379"
MAX_PARTITIONS = 64

# As people type them: an IPv6 address in the brackets of a URL, and Redis's address without a scheme.
Host = Annotated[str, AfterValidator(lambda host: host.strip().removeprefix("[").removesuffix("]"))]
RedisUrl = Annotated[str, AfterValidator(lambda url: url.strip() if "://" in url else f"redis://{url.strip()}")]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, allow_inf_nan=False)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        assert isinstance(env_settings, EnvSettingsSource)
        variables = env_settings.env_vars.items()
        env_settings.env_vars = {name: value for name, value in variables if not is_from_kubernetes(name, value or "")}
        return init_settings, env_settings


class ServiceSettings(Settings):
    redis_url: RedisUrl = Field(
        DEFAULT_REDIS_URL,
        description="The address of Redis: redis://HOST:PORT, rediss:// for TLS, unix://PATH, or "
        "redis+sentinel://HOST:PORT,.../NAME. For a Redis Cluster, give one node, or several with commas. Without "
        "it, `up` starts a private Redis.",
    )
    partitions: int = Field(
        1,
        ge=1,
        le=MAX_PARTITIONS,
        description="How many partitions the cluster has. Each has its own queues and its own leading scheduler. "
        "Give every service the same number.",
    )
    redis_password: SecretStr | None = Field(
        None,
        description="The password of Redis, if it is not in the address. Without it, `up` makes one up for its "
        "private Redis.",
    )
    redis_password_file: Path | None = Field(
        None, description="A file that holds the password of Redis, such as a mounted secret."
    )
    redis_ca: Path | None = Field(
        None, description="A PEM file with the certificate authority to trust for a rediss:// address."
    )
    allow_redis_disk: bool = Field(
        False, description="Start even if Redis saves snapshots or a log, which puts users' prompts on its disk."
    )
    lease_s: float = Field(
        2.0, ge=0.5, description="Seconds without a heartbeat after which the other services treat this one as dead."
    )
    drain_s: float = Field(
        30.0, ge=0, description="Seconds that a service waits for its running requests after SIGTERM."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least severe level that is logged."
    )
    log_format: Literal["auto", "json", "text"] = Field(
        "auto", description="The format of log lines. auto is text on a terminal, and JSON elsewhere."
    )
    metrics_host: Host = Field(
        "127.0.0.1",
        description="The address on which a service serves /metrics and /health to operators. They need no key there, "
        "and a gateway's metrics name tenants and keys, so keep it private.",
    )
    metrics_port: int = Field(
        0,
        ge=0,
        le=65535,
        description="The port for /metrics and /health on --metrics-host. 0 picks a free one. `up` gives this port to "
        "the scheduler, and the following ones to the workers and then to the gateway.",
    )
    otlp_endpoint: str = Field(
        "", description="The URL of an OTLP/HTTP collector to send traces to. Default: no tracing."
    )
    trace_share: float = Field(
        1.0,
        ge=0,
        le=1,
        description="The fraction of requests that are traced. A client that sends a trace context decides for itself.",
    )

    @model_validator(mode="after")
    def _read_password_file(self) -> Self:
        if self.redis_password_file and not self.redis_password:
            try:
                self.redis_password = SecretStr(self.redis_password_file.read_text().strip())
            except (OSError, UnicodeDecodeError) as error:
                raise StartupError(f"cannot read --redis-password-file: {error}") from None
        return self


class ModelSettings(ServiceSettings):
    model: str = Field(
        DEFAULT_MODEL,
        description="The model to serve, as [NAME=]SOURCE[@REVISION]. SOURCE is a Hugging Face name, a folder or a "
        "GGUF file. Add :QUANTIZATION to a name to pick one of its GGUF files. Clients ask for it by NAME. A gateway "
        "and `up` take several, with commas. If SOURCE is a PEFT LoRA adapter, its base model is loaded too.",
    )
    adapter: str = Field(
        "",
        description="A PEFT LoRA adapter to merge into the model, as [NAME=]SOURCE[@REVISION]. SOURCE is a folder or "
        "a Hugging Face name. With several models, NAME says which one it is for, and commas separate the adapters.",
    )


class InnerSettings(ServiceSettings):
    """For the services behind the gateway."""

    aging_s: float = Field(
        5.0,
        gt=0,
        description="When no request of a priority has been served for this many seconds, its oldest request is "
        "raised to the highest priority.",
    )
