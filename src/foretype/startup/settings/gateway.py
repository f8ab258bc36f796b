"""The gateway's settings."""

from pathlib import Path

from pydantic import Field

from foretype.protocol.request import MAX_ANSWER_WITHIN_MS
from foretype.startup.settings.common import Host, ModelSettings

MAX_GATEWAY_PROCESSES = 16


class GatewaySettings(ModelSettings):
    host: Host = Field(
        "127.0.0.1",
        description="The address that gRPC and HTTP listen on. An address that other hosts can reach needs "
        "--api-keys or --allow-anonymous.",
    )
    grpc_port: int = Field(
        50051, ge=1, le=65535, description="The port for gRPC, which the language server and the Python client use."
    )
    http_port: int = Field(8000, ge=1, le=65535, description="The port for the HTTP APIs, the playground and /health.")
    processes: int = Field(
        1,
        ge=1,
        le=MAX_GATEWAY_PROCESSES,
        description=f"How many processes the gateway runs, up to {MAX_GATEWAY_PROCESSES}. Each uses one core. They "
        "share the gateway's ports, and each gets an equal part of its limits and memory settings.",
    )
    api_keys: Path | None = Field(
        None,
        description="The file of API keys, which `foretype keys create` writes. Changes to it apply without a "
        "restart. Default: no key is needed.",
    )
    blocked: Path | None = Field(
        None,
        description="A file of words that no answer may contain, one on each line. Changes to it apply without a "
        "restart.",
    )
    allow_anonymous: bool = Field(
        False, description="Let the gateway listen for other hosts although it has no API keys."
    )
    allow_origins: str = Field(
        "",
        description="The origins of the web pages that may call the gateway, with commas. An origin may have a "
        "wildcard, as in https://*.example.com, and * alone allows all.",
    )
    tls_cert: Path | None = Field(
        None, description="A PEM file with the gateway's certificate chain. It turns TLS on for gRPC and HTTP."
    )
    tls_key: Path | None = Field(None, description="A PEM file with the private key of --tls-cert.")
    alias: str = Field(
        "",
        description="Other names that clients may use for a model, with commas. ALIAS=NAME is for the model NAME, "
        "and ALIAS alone is for the first model.",
    )
    fim: str = Field(
        "auto",
        description="The format of fill-in-the-middle prompts. auto detects it, none turns it off, and the name of a "
        "model family chooses that family's format.",
    )
    default_max_tokens: int = Field(64, ge=1, description="The max_tokens of a completion request that gives none.")
    default_temperature: float = Field(0.0, ge=0, description="The temperature of a request that gives none.")
    min_confidence: float | None = Field(
        None,
        ge=0,
        le=1,
        description="End a suggestion where its probability falls below this. 0 turns that off. A request or an API "
        "key may set its own value. Default: 0.3 for Tabby's plug-ins, and otherwise 0.",
    )
    answer_within_ms: int | None = Field(
        None,
        ge=0,
        le=MAX_ANSWER_WITHIN_MS,
        description="Shorten a suggestion's context and length so that it arrives within this many milliseconds. 0 "
        "turns that off. A request or an API key may set its own value. Default: 250 for the editing stream, Tabby's "
        "plug-ins and the playground; t_max_prompt_ms for a request that has it; and otherwise 0.",
    )
    workspace: bool | None = Field(
        None,
        description="Favour text that occurs in the rest of the file and in the user's other files. A request or an "
        "API key may set its own value. Default: on for the editing stream, and otherwise off.",
    )
    max_output_tokens: int = Field(
        2048, ge=1, description="The most tokens in an answer. A larger max_tokens is lowered to this."
    )
    max_open_requests: int = Field(4096, ge=1, description="The most requests that this gateway has open at once.")
    max_documents: int = Field(
        8192, ge=1, description="The most editing streams that this gateway has open at once. Each holds one document."
    )
    document_memory_mb: int = Field(
        512, ge=16, description="MiB of memory for the documents and workspaces of editing streams."
    )
    document_idle_s: float = Field(
        600.0, gt=0, description="Seconds of silence after which an editing stream is closed."
    )
    usage_keys: int = Field(
        500,
        ge=0,
        description="How many API keys get usage metrics of their own. The rest are counted under their tenants.",
    )
    type_through_mb: int = Field(
        64,
        ge=0,
        description="MiB of memory for recent suggestions. A user who types the start of one gets the rest from this "
        "memory (type-through). 0 turns that off.",
    )
    anchoring: bool = Field(
        True,
        description="When a plug-in sends a window of text that slides with the cursor, keep the prompt's start "
        "fixed, so that the prompt stays cached.",
    )
    editor_memory_mb: int = Field(
        128, ge=0, description="MiB of memory for the text that each editor last sent, which --anchoring needs."
    )
    recovery_s: float = Field(
        20.0,
        ge=0,
        description="Seconds that a request waits for a lost worker, scheduler or Redis to come back before it fails.",
    )
