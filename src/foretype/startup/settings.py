"""Every setting. A field `some_name` is the flag --some-name and the variable FORETYPE_SOME_NAME."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    SecretStr,
    StringConstraints,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from foretype.model.arithmetic import Arithmetic, Precision, Quantize
from foretype.model.spec import DEFAULT_MODEL
from foretype.protocol.errors import StartupError
from foretype.protocol.request import MAX_ANSWER_WITHIN_MS
from foretype.startup.variables import PREFIX, is_from_kubernetes

DEFAULT_REDIS_URL = "redis://127.0.0.1:6379"
MAX_PARTITIONS = 64
MAX_GATEWAY_PROCESSES = 16

# As people type them: an IPv6 address in the brackets of a URL, and Redis's address without a scheme.
Host = Annotated[str, AfterValidator(lambda host: host.strip().removeprefix("[").removesuffix("]"))]
RedisUrl = Annotated[str, AfterValidator(lambda url: url.strip() if "://" in url else f"redis://{url.strip()}")]
GpuName = Annotated[str, StringConstraints(pattern="^(GPU|MIG)-")]


def _check_device(device: object) -> object:
    if not re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", str(device)):
        raise ValueError("give a number from 0, or a GPU-... or MIG-... as nvidia-smi -L lists them")
    return device


def default_run_dir() -> Path:
    return Path(tempfile.gettempdir()) / f"foretype-{os.getuid()}"


def private_folder(path: Path) -> Path:
    """Creates the folder, and refuses one that another user could have planted in a shared place such as /tmp."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(
            f"cannot create {path} ({error.strerror}); give --run-dir a folder that you can write"
        ) from None
    if path.stat().st_uid not in (os.getuid(), 0):
        raise StartupError(f"{path} belongs to another user; give --run-dir a folder of your own")
    return path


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
        description="redis://, rediss:// (TLS), unix://, or redis+sentinel://HOST:PORT,.../NAME. "
        "For a Redis Cluster, any of its nodes, or several with commas.",
    )
    partitions: int = Field(
        1,
        ge=1,
        le=MAX_PARTITIONS,
        description="Parts of the cluster, each with its own queues and leading scheduler. The same for every service.",
    )
    redis_password: SecretStr | None = Field(
        None, description="Redis's password, if it is not in the address. `up` makes one up."
    )
    redis_password_file: Path | None = Field(None, description="A file that holds it, such as a mounted secret.")
    redis_ca: Path | None = Field(None, description="CA certificate that rediss:// trusts.")
    lease_s: float = Field(2.0, ge=0.5, description="Seconds without a heartbeat before this process counts as dead.")
    drain_s: float = Field(30.0, ge=0, description="Seconds that SIGTERM waits for running requests.")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="Least severe level logged.")
    log_format: Literal["auto", "json", "text"] = Field("auto", description="auto is text on a terminal, else JSON.")
    otlp_endpoint: str = Field("", description="OTLP/HTTP collector that traces go to. Default: no tracing.")
    trace_share: float = Field(1.0, ge=0, le=1, description="Share of requests traced, unless the client decides.")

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
        description="[NAME=]SOURCE[@REVISION]: a hub name, perhaps with :QUANTIZATION; a folder; or a GGUF file. "
        "A gateway takes several, with commas. A PEFT LoRA adapter brings its base.",
    )
    adapter: str = Field(
        "",
        description="[NAME=]SOURCE[@REVISION]: a PEFT LoRA adapter, as a folder or a hub name, to merge into the model "
        "of that name. Where there are several models, it takes several, with commas.",
    )


class InnerSettings(ServiceSettings):
    """For the services behind the gateway."""

    metrics_host: Host = Field("127.0.0.1", description="Address of a scheduler's or worker's /metrics and /health.")
    metrics_port: int = Field(0, ge=0, le=65535, description="Its port; 0 takes a free one. `up` counts on from it.")
    aging_s: float = Field(
        5.0, gt=0, description="Seconds that a priority class may stand still before one is promoted."
    )


class GatewaySettings(ModelSettings):
    host: Host = Field("127.0.0.1", description="Address that gRPC and HTTP listen on.")
    grpc_port: int = Field(50051, ge=1, le=65535, description="gRPC port.")
    http_port: int = Field(8000, ge=1, le=65535, description="HTTP port.")
    processes: int = Field(
        1,
        ge=1,
        le=MAX_GATEWAY_PROCESSES,
        description=f"The gateway's processes, up to {MAX_GATEWAY_PROCESSES}; each uses one core. "
        "They share its ports, and divide its limits and its memory settings equally.",
    )
    api_keys: Path | None = Field(None, description="TOML file of API keys; changes apply without a restart.")
    blocked: Path | None = Field(
        None, description="File of words that no answer may hold, one a line; changes apply without a restart."
    )
    allow_anonymous: bool = Field(False, description="Listen beyond loopback without API keys.")
    allow_origins: str = Field("", description="Web origins whose pages may call the gateway, with commas, or *.")
    tls_cert: Path | None = Field(None, description="PEM certificate chain; turns TLS on for gRPC and HTTP.")
    tls_key: Path | None = Field(None, description="PEM private key of that certificate.")
    alias: str = Field("", description="More names for models, with commas: ALIAS, or ALIAS=NAME.")
    fim: str = Field("auto", description="Fill-in-the-middle format: auto, none, or a family's name.")
    default_max_tokens: int = Field(64, ge=1, description="max_tokens of a completion that gives none.")
    default_temperature: float = Field(0.0, ge=0, description="Temperature of a request that gives none.")
    min_confidence: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Cut a suggestion where its probability falls below this. A request or a key may set its own. "
        "Default: 0, which is off; 0.3 for Tabby's plug-ins.",
    )
    answer_within_ms: int | None = Field(
        None,
        ge=0,
        le=MAX_ANSWER_WITHIN_MS,
        description="Fit a suggestion's context and length to this time; 0 is off. A request or a key may set its own. "
        "Default: 250 for the editing stream, Tabby's plug-ins and the playground; t_max_prompt_ms; or else off.",
    )
    workspace: bool | None = Field(
        None,
        description="Mix counts from the rest of the file and from other files with the model. A request or a key may "
        "set its own. Default: on for the editing stream, and off elsewhere.",
    )
    max_output_tokens: int = Field(2048, ge=1, description="Larger max_tokens are lowered to this.")
    max_open_requests: int = Field(4096, ge=1, description="Requests that this gateway holds open at once.")
    max_documents: int = Field(8192, ge=1, description="Editing streams that this gateway holds open at once.")
    document_memory_mb: int = Field(512, ge=16, description="Memory for their documents and workspaces.")
    document_idle_s: float = Field(600.0, gt=0, description="An editing stream that is silent this long is closed.")
    usage_keys: int = Field(500, ge=0, description="API keys that have usage metrics of their own.")
    type_through_mb: int = Field(64, ge=0, description="Memory for recent suggestions; 0 turns type-through off.")
    anchoring: bool = Field(True, description="Hold a sliding window's start still, which keeps its prompt cached.")
    editor_memory_mb: int = Field(128, ge=0, description="Memory for editors' latest windows and their anchors.")
    recovery_s: float = Field(20.0, ge=0, description="Seconds that requests wait for a lost service to come back.")


class SchedulerSettings(InnerSettings):
    disaggregation: Literal["auto", "always"] = Field(
        "auto", description="auto sends a short uncached tail straight to a decode worker; always never does."
    )
    direct_tail_tokens: int = Field(96, ge=0, description="The longest uncached tail that counts as short.")
    max_batch_size: int = Field(16, ge=1, description="Requests in a microbatch.")
    max_batch_tokens: int = Field(2048, ge=1, description="Uncached prompt tokens in a microbatch.")
    max_batch_delay_ms: float = Field(10.0, ge=0, description="How long a microbatch waits to fill.")
    order: Literal["deadline", "fifo", "sjf"] = Field("deadline", description="Order of a tenant's work in a class.")
    max_queue: int = Field(1024, ge=1, description="Requests that may wait for one model, in each partition.")
    max_queue_wait_s: float = Field(120.0, gt=0, description="A request that has waited this long is refused.")


class WorkerSettings(ModelSettings, InnerSettings):
    backend: Literal["auto", "cpu", "cuda", "reference", "transformers"] = Field(
        "auto",
        description="Kernels to run the model with. auto is cuda where there is a GPU, else cpu; "
        "and transformers for a family that those lack.",
    )
    precision: Precision = Field(
        "fast", description="For the cpu back end. fast multiplies 16-bit integers; exact computes in float32."
    )
    quantize: Quantize = Field("none", description="Round the weights to 8 bits, or on CPUs to 4, when loading them.")
    device: Annotated[NonNegativeInt | GpuName, BeforeValidator(_check_device)] = Field(
        0, description="The worker's GPU or MIG slice, or the first of them: a number, or a UUID from nvidia-smi -L."
    )
    tensor_parallel: int = Field(
        1, ge=1, le=16, description="GPUs, and processes, that a worker's model is split over."
    )
    pipeline_parallel: int = Field(
        1, ge=1, le=16, description="Stages that a worker's layers are split into, each with --tensor-parallel GPUs."
    )
    pipeline_leader: str = Field(
        "",
        description="[HOST:]PORT at which stages that are started one by one meet; HOST defaults to 127.0.0.1. "
        "Default: the worker starts all its stages on its own host.",
    )
    node_rank: int = Field(
        0, ge=0, description="With --pipeline-leader: 0 for the worker, which listens there, and 1 on for its stages."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="For the cuda and reference back ends. auto is 16 bits on a GPU, else float32."
    )
    kv_dtype: Literal["auto", "fp8"] = Field(
        "auto", description="fp8 halves the KV of the cuda and reference back ends. auto keeps it in --dtype."
    )
    gpu_memory_fraction: float = Field(
        0.9, gt=0, le=1, description="The worker's share of its card or slice. `up` divides it among those on one card."
    )
    cuda_graphs: bool = Field(True, description="Replay small steps as CUDA graphs.")
    threads: int | None = Field(None, ge=1, description="Most threads for a step. Default: the usable cores.")
    max_context: int | None = Field(None, ge=2, description="Longest prompt plus answer. Default: the model's.")
    kv_cache_tokens: int | None = Field(
        None,
        ge=2,
        description="Size of the KV pool. Default: on a GPU, what is free; else the tokens that would fill a fifth of "
        "the memory in float32, up to 4 GiB (decode) or 256 MiB (prefill), and one context if that fits in a third. "
        "With --precision fast they take about half of that.",
    )
    kv_idle_s: float = Field(
        600.0,
        ge=0,
        description="KV in a CPU's pool that nobody has used for this long is dropped, and its memory given back; "
        "0 keeps it.",
    )
    kv_host_mb: int | None = Field(
        None,
        ge=0,
        description="MiB of host memory in which a decode worker keeps the KV that its pool evicts; 0 is off. "
        "Default: on a GPU, a sixteenth of the memory, up to 4 GiB; else off.",
    )
    max_running: int | None = Field(
        None, ge=1, description="Sequences in the running batch. Default: 32; on a GPU, 16 to 256 by its memory."
    )
    step_tokens: int | None = Field(
        None,
        ge=1,
        description="Tokens in one step; longer prompts are chunked. "
        "Default: 128; on a GPU, 256 to 2048 by its memory.",
    )
    batching: Literal["continuous", "static"] = Field(
        "continuous", description="static lets nobody join a running batch. It is only for comparison."
    )
    prefix_cache: bool = Field(True, description="Reuse the KV of earlier prompts.")
    speculate: bool = Field(True, description="Draft tokens from the prompt, predictions and earlier suggestions.")
    draft_model: str = Field(
        "", description="A small model with the same tokenizer, given as --model is, that drafts tokens where it pays."
    )
    draft_context: int = Field(128, ge=16, le=8192, description="The least of a prompt's end that it reads, in tokens.")
    phrases: str = Field(
        "",
        description="NAME=FILE, with commas: lists of phrases that requests may be kept to. Decode workers read them; "
        "changes apply without a restart.",
    )
    stream_interval_ms: float = Field(
        40.0, ge=0, description="Tokens between an answer's first and last are sent this often; 0 sends every step's."
    )
    transport: str = Field(
        "auto", description="Hand-off transports to try in order, with commas: cuda-ipc, nccl, shm, tcp, gloo."
    )
    handoff_host: Host = Field(
        "127.0.0.1", description="Address at which others reach this worker; auto is the one towards Redis."
    )
    handoff_port: int = Field(0, ge=0, le=65535, description="Its port; 0 takes a free one.")
    handoff_lease_s: float = Field(30.0, gt=0, description="Seconds that offered KV is held for its receiver.")
    cluster_secret: SecretStr | None = Field(
        None, description="Workers prove that they know it before KV moves. Default: a file in the run folder."
    )
    hang_s: float = Field(10.0, gt=0, description="A step this long, and far longer than expected, is a hang.")
    run_dir: Path = Field(default_factory=default_run_dir, description="Where the workers of one host meet.")
    cache_dir: Path = Field(
        default_factory=lambda: Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "foretype",
        description="Where packed weights and compiled kernels are kept.",
    )

    @model_validator(mode="after")
    def _check_pipeline(self) -> Self:
        if self.node_rank and not self.pipeline_leader:
            raise StartupError("--node-rank needs --pipeline-leader, the address of the stage with --node-rank 0")
        if self.pipeline_leader and self.pipeline_parallel == 1:
            raise StartupError("--pipeline-leader needs --pipeline-parallel 2 or more")
        if self.node_rank >= self.pipeline_parallel:
            raise StartupError(f"--node-rank must be less than --pipeline-parallel {self.pipeline_parallel}")
        if self.pipeline_leader:
            _split_leader(self.pipeline_leader)
        return self

    @property
    def leader_address(self) -> tuple[str, int]:
        return _split_leader(self.pipeline_leader)

    @property
    def ranks(self) -> int:
        """The worker's processes, in all its stages."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def local_ranks(self) -> int:
        """Those of them that this command runs."""
        return self.tensor_parallel if self.pipeline_leader else self.ranks

    @property
    def has_draft_model(self) -> bool:
        return bool(self.draft_model) and self.speculate

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.precision, self.quantize)


def _split_leader(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}" if ":" in address else f"//:{address}")
        if parts.port:
            return parts.hostname or "127.0.0.1", parts.port
    raise StartupError(f"--pipeline-leader must be HOST:PORT or PORT, not {address}")


class StackSettings(GatewaySettings, SchedulerSettings, WorkerSettings):
    """`foretype up` hands each setting that was given on to the services."""

    prefill: int = Field(
        1, ge=0, le=64, description="Prefill workers for each model. Unless given, none if GPU memory is too short."
    )
    decode: int = Field(1, ge=1, le=64, description="Decode workers for each model.")
    workers_only: bool = Field(False, description="Start no gateway and no scheduler; join those at --redis-url.")
    redis_port: int | None = Field(None, ge=1, le=65535, description="Port of the private Redis. Default: a free one.")
