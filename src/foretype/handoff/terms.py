"""What two workers must agree on before KV moves between them."""

import os
import secrets
from dataclasses import dataclass, field

from foretype.errors import StartupError
from foretype.handoff.transports import TRANSPORTS
from foretype.kv.memory import BlockMemory
from foretype.network import is_loopback
from foretype.settings import WorkerSettings, private_folder


@dataclass(frozen=True)
class Terms:
    secret: bytes = field(repr=False)
    layout: str
    memory: BlockMemory
    transports: list[str]  # the best first


def usable_transports(setting: str) -> list[str]:
    return list(TRANSPORTS) if setting == "auto" else [setting]


def cluster_secret(settings: WorkerSettings) -> bytes:
    if settings.cluster_secret:
        return settings.cluster_secret.get_secret_value().encode()
    if not is_loopback(settings.handoff_host):
        raise StartupError("a hand-off beyond loopback needs a secret; set FORETYPE_CLUSTER_SECRET on every worker")
    path = private_folder(settings.run_dir) / "cluster-secret"
    if not path.exists():
        draft = path.with_suffix(f".{secrets.token_hex(4)}")
        draft.touch(mode=0o600)
        draft.write_text(secrets.token_hex(32))
        try:
            os.link(draft, path)  # unlike a rename, it fails if another worker was first
        except FileExistsError:
            pass
        finally:
            draft.unlink()
    return path.read_bytes()
