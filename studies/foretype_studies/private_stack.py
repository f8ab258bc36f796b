"""A throwaway stack on free ports, for benchmarks and the chaos run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from foretype.stack.stack import Stack
from foretype.startup.settings import StackSettings


@contextmanager
def private_stack(tenants: int = 1, redis_host: str = "127.0.0.1", **given: Any) -> Iterator[Stack]:
    """With Redis running and no service yet. Tenant N, from 0, has the API key `key_of(N)`."""
    defaults: dict[str, Any] = {"log_level": "error", "host": "127.0.0.1", "partitions": 1, "adapter": ""}
    settings = StackSettings(**defaults | given)
    settings.model_fields_set.discard("redis_url")  # never one from the environment: it may be a real cluster's
    with Stack(settings) as stack:
        stack.settings.grpc_port = stack.group.reserve_port()
        stack.settings.http_port = stack.group.reserve_port()
        stack.settings.api_keys = stack.group.folder / "keys.toml"
        entries = (f'[[key]]\ntenant = "{tenant}"\nsecret = "{key_of(tenant)}"\n' for tenant in range(tenants))
        stack.settings.api_keys.write_text("\n".join(entries))
        stack.start_redis(redis_host)
        yield stack


def key_of(tenant: int) -> str:
    return f"key-{tenant}"


@contextmanager
def serving_stack(tenants: int = 1, **given: Any) -> Iterator[Stack]:
    with private_stack(tenants, **given) as stack:
        stack.start_services()
        stack.wait_until_joined()
        yield stack
