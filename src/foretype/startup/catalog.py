"""Which command takes which settings, and the groups in which --help and docs/settings.md list them."""

from collections.abc import Iterable
from difflib import SequenceMatcher

from pydantic.fields import FieldInfo

from foretype.startup.settings import GatewaySettings, SchedulerSettings, ServiceSettings, StackSettings, WorkerSettings

SERVICES: dict[str, type[ServiceSettings]] = {
    "gateway": GatewaySettings,
    "scheduler": SchedulerSettings,
    "prefill-worker": WorkerSettings,
    "decode-worker": WorkerSettings,
}
SERVING_COMMANDS: dict[str, type[ServiceSettings]] = {"up": StackSettings, **SERVICES}

# What most people need. --help shows these above the groups.
COMMON: dict[type[ServiceSettings], list[str]] = {
    StackSettings: ["model", "host", "http_port", "grpc_port", "api_keys", "decode", "quantize"],
    GatewaySettings: ["model", "redis_url", "host", "http_port", "grpc_port", "api_keys"],
    SchedulerSettings: ["redis_url", "metrics_host", "metrics_port"],
    WorkerSettings: ["model", "redis_url", "quantize", "device", "handoff_host", "metrics_port"],
}

_GROUPS = {
    "Models": "model adapter alias fim max_context",
    "Network and access": "host http_port grpc_port api_keys allow_anonymous allow_origins tls_cert tls_key "
    "allow_redis_disk",
    "Processes": "prefill decode workers_only processes threads",
    "Suggestions": "default_max_tokens default_temperature max_output_tokens min_confidence answer_within_ms "
    "workspace anchoring blocked phrases",
    "Redis": "redis_url redis_port redis_password redis_password_file redis_ca partitions",
    "Logs, metrics and traces": "log_level log_format metrics_host metrics_port usage_keys otlp_endpoint trace_share",
    "Back end and precision": "backend quantize precision dtype kv_dtype",
    "GPUs": "device gpu_memory_fraction tensor_parallel pipeline_parallel pipeline_leader node_rank cuda_graphs",
    "KV cache": "kv_cache_tokens kv_host_mb kv_idle_s prefix_cache",
    "Gateway limits": "max_open_requests max_documents document_memory_mb document_idle_s editor_memory_mb "
    "type_through_mb",
    "Queues": "max_queue max_queue_wait_s order aging_s",
    "Batching": "max_running step_tokens max_batch_size max_batch_tokens max_batch_delay_ms stream_interval_ms "
    "batching",
    "Speculative decoding": "speculate draft_model draft_context",
    "KV hand-off between workers": "disaggregation direct_tail_tokens handoff_host handoff_port cluster_secret "
    "transport handoff_lease_s",
    "Failures and shutdown": "drain_s recovery_s lease_s hang_s",
    "Folders": "cache_dir run_dir",
}
GROUPS = {title: names.split() for title, names in _GROUPS.items()}
GROUP_OF = {name: title for title, names in GROUPS.items() for name in names}


def services_taking(name: str) -> list[str]:
    """Empty for a setting that only `up` has."""
    return [service for service, kind in SERVICES.items() if name in kind.model_fields]


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def as_text(value: object) -> str:
    """As it would be written in a variable."""
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")


def default_of(field: FieldInfo) -> str:
    """Empty if there is none, or if it depends on something, in which case the description gives it."""
    return "" if field.default_factory else as_text(field.default)


def nearest_name(written: str, names: Iterable[str]) -> str:
    """Names that have its first word are preferred, so that `keys_file` finds `api_keys`."""
    written = written[:80]  # the comparison takes quadratic time
    first_word = written.partition("_")[0]
    return max(
        names, key=lambda name: SequenceMatcher(None, written, name).ratio() + 0.2 * (first_word in name.split("_"))
    )
