"""The connection to a gateway."""

import json
import re
from typing import Any

import grpc

from foretype.startup.network import is_this_host
from foretype.v1 import completion_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"
_SERVICE = pb.DESCRIPTOR.services_by_name["Completion"]

# A gateway that stops answers CANCELLED to a call that it has not begun. gRPC repeats no call that has had a response.
_RETRY = {
    "maxAttempts": 3,
    "initialBackoff": "0.01s",
    "maxBackoff": "0.1s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["CANCELLED"],
}
# These are quick, and change nothing the second time. So they are also repeated when their connection breaks.
_UNARY = [{"service": _SERVICE.full_name, "method": name} for name in ("ListModels", "CountTokens", "Report")]
_METHODS = [
    {"name": [{}], "retryPolicy": _RETRY},
    {"name": _UNARY, "retryPolicy": _RETRY | {"retryableStatusCodes": ["CANCELLED", "UNAVAILABLE"]}},
]
_CHANNEL_OPTIONS = [
    ("grpc.service_config", json.dumps({"methodConfig": _METHODS})),
    # A gateway that is frozen or cut off closes no connection, so only an unanswered ping shows that it is lost.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    # gRPC would wait for up to two minutes before it tries a restarted gateway again.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # gRPC would share one connection among all of a program's clients, and so send them to one gateway process.
    ("grpc.use_local_subchannel_pool", 1),
]


def open_channel(api: Any, address: str, tls: bool | bytes) -> Any:
    """Besides HOST:PORT and gRPC's own forms of address, it takes a URL such as https://HOST:PORT/."""
    if tls == b"":  # which would otherwise mean no TLS at all
        raise ValueError("tls is empty; give True, or the PEM of a CA")
    address = address.strip()
    if url := re.fullmatch(r"(?:http|grpc)(s?)://([^/]*).*", address, re.IGNORECASE):
        address, tls = url[2], tls or bool(url[1])
    if is_this_host(address) and not re.search(r":\d+$", address):
        address += ":50051"
    options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not is_this_host(address)))]
    if not tls:
        return api.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(tls if isinstance(tls, bytes) else None)
    return api.secure_channel(address, credentials, options)


def metadata_for(api_key: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()
