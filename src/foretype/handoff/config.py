"""What two workers must agree on before KV moves between them."""

import os
import secrets
from dataclasses import dataclass, field

from foretype.handoff.transports import TRANSPORTS
from foretype.kv.memory import BlockMemory
from foretype.protocol.errors import StartupError
from foretype.startup.network import address_towards, is_loopback
from foretype.startup.settings import WorkerSettings, private_folder


@dataclass(frozen=True)
class HandoffConfig:
    secret: bytes = field(repr=False)
    layout: str
    memory: BlockMemory
    transports: list[str]  # the best first


def prepare_handoff(settings: WorkerSettings) -> None:
    """Before the weights load, which a mistake here should not wait for."""
    if settings.handoff_host == "auto":
        settings.handoff_host = address_towards(settings.redis_url)
    cluster_secret(settings)


def make_handoff_config(
    settings: WorkerSettings, revision: str, block_layout: str, memory: BlockMemory, rank: int = 0
) -> HandoffConfig:
    layout = f"{revision}/{block_layout}/{rank} of {settings.ranks}"
    transports = usable_transports(settings.transport, memory, settings.ranks)
    return HandoffConfig(cluster_secret(settings), layout, memory, transports)


def usable_transports(setting: str, memory: BlockMemory, ranks: int = 1) -> list[str]:
    """`ranks` counts the worker's processes, in all its stages."""
    usable = [name for name, kind in TRANSPORTS.items() if memory.device.partition(":")[0] in kind.devices]
    if memory.is_on_slice:
        usable = ["tcp"]  # the others are not even tried, as NCCL would take long to fail
    if setting == "auto":
        # Ranks and stages use NCCL in every step. NCCL can deadlock unless every card launches the work of all its
        # communicators in one order, and hand-offs start from threads of their own, at any time.
        if ranks > 1:
            usable = [name for name in usable if name != "nccl"]
        return usable[: usable.index("tcp") + 1]  # where TCP fails, nothing works
    names = [name.strip().lower() for name in setting.split(",")]
    if unusable := [name for name in names if name not in usable]:
        what = "a MIG slice" if memory.is_on_slice else "this back end"
        raise StartupError(f"--transport {unusable[0]} does not suit {what}; choose from: {', '.join(usable)}")
    return names


def cluster_secret(settings: WorkerSettings) -> bytes:
    if settings.cluster_secret:
        return settings.cluster_secret.get_secret_value().encode()
    # A run folder that was chosen may be a volume that the workers share. The default one is this host's alone.
    if "run_dir" not in settings.model_fields_set:
        if not is_loopback(settings.handoff_host):
            raise StartupError("a hand-off beyond loopback needs a secret; set FORETYPE_CLUSTER_SECRET on every worker")
        if settings.pipeline_leader and not is_loopback(settings.leader_address[0]):
            raise StartupError("a pipeline beyond loopback needs a secret; set FORETYPE_CLUSTER_SECRET on every stage")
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
