"""Requests through every service, on a tiny model in float32, whose tokens transformers must confirm."""

import random
import tempfile
import time
from pathlib import Path
from typing import Any

from foretype.client import Client
from gpu_check.cluster import API_KEY, LOCAL_TRANSPORT, Cluster, Placement, running_cluster
from gpu_check.machine import GPUS, check_machine
from gpu_check.report import Report
from gpu_check.sizes import FULL, SMALL
from support import checkpoints
from support.tokenizing import byte_level_tokenizer

_SETTINGS: dict[str, Any] = {"dtype": "float32", "kv_cache_tokens": 2048}
_NEAR_TIE = 1e-3
_FORGETTING_S = 60


def over_cuda_ipc(report: Report) -> None:
    check_machine(report)
    model = tiny_model(report.scratch)
    with running_cluster(model, SMALL if report.small else FULL, transport=LOCAL_TRANSPORT, **_SETTINGS) as cluster:
        cluster.check_back_ends(report)
        _check_request(report, cluster, model, LOCAL_TRANSPORT, seed=0)


def over_nccl(report: Report) -> None:
    check_machine(report)
    model = tiny_model(report.scratch)
    transport = "nccl" if GPUS else "gloo"
    prefill, decode = nccl_placements(report)
    size = SMALL if report.small else FULL
    with running_cluster(model, size, prefill, decode, transport=transport, **_SETTINGS) as cluster:
        _form_pair(report, cluster)
        _check_request(report, cluster, model, transport, seed=1)

        [peer] = cluster.stack.children("prefill-worker")
        peer.kill()
        cluster.stack.group.children.remove(peer)
        cluster.spawn("prefill-worker", prefill)
        deadline = time.monotonic() + _FORGETTING_S
        while (peers := cluster.decode_transports()) and time.monotonic() < deadline:
            pass  # each status takes a few heartbeats
        report.check("lost peer", not peers, "the decode worker lives, and drops the group")

        cluster.stack.wait_until_joined()
        _form_pair(report, cluster)
        _check_request(report, cluster, model, transport, seed=2)


def nccl_placements(report: Report) -> tuple[Placement, Placement]:
    """For two processes that NCCL is to connect."""
    variables = {"NCCL_DEBUG": "WARN"}
    if GPUS > 1:
        report.note("path", "NCCL between two cards")
        return Placement(0, variables), Placement(1, variables)
    # NCCL refuses two ranks with the same host and bus id, and takes the host from NCCL_HOSTID.
    one_card = "NCCL over loopback sockets, with each process posing as a host; that leaves out NVLink and PCIe"
    report.note("path", one_card if GPUS else "gloo, in place of NCCL")
    variables |= {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_MNNVL_ENABLE": "0"}
    return Placement(0, variables | {"NCCL_HOSTID": "first"}), Placement(0, variables | {"NCCL_HOSTID": "second"})


def _form_pair(report: Report, cluster: Cluster) -> None:
    """A pair forms at its first transfer, which may give up waiting for it. So that one is not checked."""
    began = time.monotonic()
    with Client(cluster.address, API_KEY) as client:
        client.complete(random.choices(range(3, 690), k=8), max_tokens=2, ignore_eos=True)
    report.note("first request", f"{time.monotonic() - began:.1f} s, with the pair's set-up")


def _check_request(report: Report, cluster: Cluster, model: Path, transport: str, seed: int) -> None:
    prompt_tokens, new_tokens = (34, 4) if report.small else (300, 24)
    prompt = random.Random(seed).choices(range(3, 690), k=prompt_tokens)
    before = cluster.decode_counters()
    with Client(cluster.address, API_KEY) as client:
        answer = client.complete(prompt, max_tokens=new_tokens, ignore_eos=True).token_ids
    counted = cluster.decode_counters() - before

    moved = counted[f"handoff_bytes_{transport}"]
    computed = counted["prompt_tokens_computed"]
    text = f"{moved} bytes came by {transport}, and the decode worker computed {computed} prompt tokens"
    report.check("hand-off", moved > 0 and computed == 0, text)
    check_answer(report, model, prompt, answer, new_tokens)


def check_answer(report: Report, model: Path, prompt: list[int], answer: list[int], new_tokens: int) -> None:
    rows = checkpoints.oracle_logits(checkpoints.load_oracle(model), prompt + answer)[len(prompt) - 1 : -1]
    agreed = sum(bool(row.max() - row[token] <= _NEAR_TIE) for row, token in zip(rows, answer, strict=True))
    report.check("answer", agreed == new_tokens, f"{agreed} of {new_tokens} tokens are transformers' first choice")


def tiny_model(scratch: Path) -> Path:
    """Each of its tokens depends on the whole prompt, so damaged KV shows."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    tokenizer = byte_level_tokenizer()
    checkpoints.save(folder, checkpoints.build_model("qwen2", tokenizer), tokenizer)
    return folder
