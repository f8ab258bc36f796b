"""The CPU back end: describes each step to the native code, and keeps the threads that help with it."""

import hashlib
import threading
from collections.abc import Sequence
from pathlib import Path

import numba
import numpy as np
from filelock import FileLock

from foretype.engine.rope import rotary_table
from foretype.kernels.backend import Capacity, Logits, Span
from foretype.kernels.cpu import attention, dense, execute, records
from foretype.kernels.cpu.cores import CoreBoard
from foretype.kernels.cpu.packing import PackedWeights
from foretype.kernels.cpu.plan import Plan
from foretype.kernels.cpu.records import address, aligned_zeros
from foretype.kv import blocks_for
from foretype.kv.memory import BlockMemory
from foretype.model.checkpoint import Checkpoint


class CpuBackend:
    layout = "cpu-strips-float32"

    def __init__(
        self, checkpoint: Checkpoint, capacity: Capacity, cache_dir: Path, board: CoreBoard, threads: int
    ) -> None:
        config = checkpoint.config
        self._weights = PackedWeights(checkpoint, cache_dir)
        self._plan = Plan(config, self._weights, capacity)
        page_bytes = attention.page_bytes(config.head_dim)
        self.memory = BlockMemory(capacity.blocks, config.layers * config.kv_heads * page_bytes, capacity.shareable)
        self._rotary = rotary_table(config, capacity.context) if config.rope else None
        group = config.heads // config.kv_heads
        self._run_tokens = max(1, attention.QUERY_ROWS // group)

        sizes = dict.fromkeys(("tokens", "positions", "tables", "wanted", "runs"), capacity.step_tokens + 1)
        sizes["blocks"] = capacity.step_tokens * blocks_for(capacity.context)
        self._inputs = {name: np.zeros(size, np.int32) for name, size in sizes.items()}
        self._step = np.zeros(1, records.STEP)
        constants = {name: address(array) for name, array in self._inputs.items()} | {
            "cache": address(np.frombuffer(self.memory.buffer, np.uint8)),
            "block_bytes": self.memory.block_bytes,
            "page_bytes": page_bytes,
            "rotary": 0 if self._rotary is None else address(self._rotary),
        }
        for name in ("heads", "kv_heads", "head_dim", "norm_eps", "attention_scale"):
            constants[name] = getattr(config, name)
        for name, value in constants.items():
            self._step[name] = value

        control_bytes = execute.COUNTERS + execute.COUNTER_BYTES * len(self._plan.operations)
        self._control = aligned_zeros(control_bytes // 8, np.int64)
        scratch_bytes = max(dense.SCRATCH_BYTES, attention.scratch_bytes(config.head_dim, group))
        self._scratch = [aligned_zeros(scratch_bytes, np.uint8) for _ in range(threads)]
        self._board = board
        team = (self._plan.operations, self._step, address(self._control), address(board.slots), board.slot, threads)
        self._arguments = [(*team, address(scratch), rank) for rank, scratch in enumerate(self._scratch)]
        _compile(cache_dir, self._arguments[0])
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        for rank, alarm in enumerate(self._alarms, start=1):
            threading.Thread(target=self._help, args=(rank, alarm), name=f"kernel-{rank}", daemon=True).start()

    def forward(self, spans: Sequence[Span]) -> Logits | None:
        self._control[execute.INTERRUPTED // 8] = 0
        wanted = self._describe(spans)
        for alarm in self._alarms:
            alarm.set()
        return self._plan.logits[:wanted] if execute.work(*self._arguments[0]) else None

    def interrupt(self) -> None:
        self._control[execute.INTERRUPTED // 8] = 1

    def _describe(self, spans: Sequence[Span]) -> int:
        inputs: dict[str, list[int]] = {name: [] for name in self._inputs}
        row = 0
        for span in spans:
            count = len(span.tokens)
            inputs["tokens"] += span.tokens
            inputs["positions"] += range(span.start, span.start + count)
            inputs["tables"] += [len(inputs["blocks"])] * count
            inputs["blocks"] += span.blocks
            inputs["runs"] += range(row, row + count, self._run_tokens)
            row += count
            inputs["wanted"] += range(row - span.wanted, row)
        wanted = len(inputs["wanted"])
        if row >= len(self._inputs["tokens"]):
            raise ValueError(f"a step of {row} tokens exceeds this back end's capacity")
        self._step["rows"], self._step["wanted_rows"], self._step["query_runs"] = row, wanted, len(inputs["runs"])
        inputs["runs"].append(row)
        for name, values in inputs.items():
            self._inputs[name][: len(values)] = values
        return wanted

    def _help(self, rank: int, alarm: threading.Event) -> None:
        while alarm.wait():
            alarm.clear()
            execute.work(*self._arguments[rank])


def _compile(cache_dir: Path, arguments: tuple[object, ...]) -> None:
    """Compiles the kernels, or loads them if any worker on this host has."""
    if execute.work.signatures:
        return
    # Numba only notices changes to the entry point's own file, so the folder is named after all of them.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    folder = cache_dir / "kernels" / hashlib.sha256(sources).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    numba.config.CACHE_DIR = str(folder)
    execute.work.enable_caching()
    with FileLock(folder / "lock"):
        execute.work.compile(tuple(numba.typeof(argument) for argument in arguments))
