"""What `foretype keys list` shows."""

from typing import Any

from foretype.cli.tables import add_row, console, new_table
from foretype.keys.file import KeysFile, Quota

_QUOTA_HEADINGS = ("Requests/s", "Burst", "Concurrent")
Report = dict[str, list[dict[str, Any]]]


def describe(file: KeysFile) -> Report:
    keys = [
        {
            "name": key.name,
            "tenant": key.tenant,
            "state": key.state,
            "expires": key.expires and key.expires.isoformat(timespec="seconds").replace("+00:00", "Z"),
            "max_priority": key.max_priority.label,
            "min_confidence": key.min_confidence,
            "answer_within_ms": key.answer_within_ms,
            "workspace": key.workspace,
            "models": sorted(key.models),
            "phrases": sorted(key.phrases),
            "blocked_words": sum(map(len, key.blocked)),
            **_limits(key.quota),
        }
        for key in file.keys.values()
    ]
    tenants = [
        {"name": name, "share_cache": name in file.sharing_tenants, **_limits(quota)}
        for name, quota in file.tenant_quotas.items()
    ]
    return {"keys": keys, "tenants": tenants}


def print_tables(report: Report) -> None:
    keys = new_table("Key", "Tenant", "State", "Expires", "Priority", numbers=_QUOTA_HEADINGS)
    for key in report["keys"]:
        add_row(keys, *_cells(key, "name", "tenant", "state", "expires", "max_priority", *Quota._fields))
    console().print(keys)
    if report["tenants"]:
        tenants = new_table("Tenant", "Cache", numbers=_QUOTA_HEADINGS, title="Limits over all of a tenant's keys")
        for tenant in report["tenants"]:
            cache = "shared" if tenant["share_cache"] else "each key's own"
            add_row(tenants, tenant["name"], cache, *_cells(tenant, *Quota._fields))
        console().print("", tenants)


def _limits(quota: Quota) -> dict[str, float | None]:
    return {name: limit or None for name, limit in quota._asdict().items()}


def _cells(row: dict[str, Any], *fields: str) -> list[object]:
    return [f"{row[field]:g}" if isinstance(row[field], float) else row[field] or "-" for field in fields]
