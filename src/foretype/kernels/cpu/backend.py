"""The CPU back end: describes each step to the native code, and keeps the threads that help with it."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from foretype.kernels.backend import Capacity, Span
from foretype.kernels.cpu import layout, records, screening
from foretype.kernels.cpu.amx import amx_routines
from foretype.kernels.cpu.cores import CoreBoard
from foretype.kernels.cpu.flatten import flatten, flatten_states, largest_sizes, largest_state_sizes
from foretype.kernels.cpu.formats import INT16
from foretype.kernels.cpu.machine_code import as_function, load_routines
from foretype.kernels.cpu.packing import PackedWeights
from foretype.kernels.cpu.plan import Plan
from foretype.kernels.cpu.processor import this_processor
from foretype.kernels.cpu.records import address, aligned_zeros
from foretype.kernels.sampler import Logits, SampleRequest
from foretype.kv.memory import BlockMemory, HostMemory
from foretype.kv.state_layout import StateLayout
from foretype.model.arithmetic import Arithmetic
from foretype.model.checkpoint import Checkpoint
from foretype.model.config import DeltaNet, ModelConfig
from foretype.protocol.errors import StartupError


class CpuBackend:
    name = "cpu"

    def __init__(
        self,
        checkpoint: Checkpoint,
        capacity: Capacity,
        cache_dir: Path,
        board: CoreBoard,
        threads: int,
        arithmetic: Arithmetic,
        stage: ModelConfig | None = None,
    ) -> None:
        config = stage or checkpoint.config
        int16 = arithmetic.precision == "fast"
        if int16 and config.head_dim > INT16.group_inputs:
            raise StartupError(f"heads of more than {INT16.group_inputs} dimensions need --precision exact")
        self.layout = "strips-int16" if int16 else "strips-float32"
        page_bytes = layout.page_bytes(config.head_dim, int16)
        self._weights = PackedWeights(checkpoint, cache_dir, arithmetic, stage)
        self._plan = Plan(config, self._weights, capacity, page_bytes)
        keys_routine, values_routine = ("keys", "values") if int16 else ("float32", "float32")
        routines = load_routines(cache_dir, {"step", keys_routine, values_routine, *self._plan.routines})
        with_amx = amx_routines(cache_dir, self._plan.routines)
        self._plan.link(routines, with_amx)
        self.instructions = this_processor().vector_instructions + (" and AMX" if with_amx else "")
        memory = HostMemory(capacity.blocks, config.kv_layers * config.kv_heads * page_bytes, capacity.shareable)
        memory.touch()
        self.memory: BlockMemory = memory
        self.states = StateLayout.of(config, memory.block_bytes)
        group = config.heads // config.kv_heads
        self._run_tokens = max(1, layout.QUERY_ROWS // group)
        self._part_tokens = layout.PART_TOKENS if int16 else capacity.context
        parts, partial_bytes = -(-capacity.context // self._part_tokens), layout.partial_bytes(config.head_dim)
        part_stride = capacity.step_tokens * config.heads * partial_bytes
        self._partials = aligned_zeros(parts * part_stride, np.uint8)

        sizes = largest_sizes(capacity, parts) | (largest_state_sizes(capacity) if config.delta_net else {})
        self._inputs = {name: np.zeros(size, np.int32) for name, size in sizes.items()}
        self._reaches = np.zeros(capacity.step_tokens, np.float32)
        self._masks = np.zeros((capacity.step_tokens, 2), np.int64)
        self._step = np.zeros(1, records.STEP)
        constants = {name: address(array) for name, array in self._inputs.items()} | {
            "cache": address(np.frombuffer(memory.buffer, np.uint8)),
            "block_bytes": self.memory.block_bytes,
            "page_bytes": page_bytes,
            "keys_bytes": layout.keys_bytes(config.head_dim, int16),
            "int16_pages": int16,
            "multiply_keys": routines[keys_routine],
            "multiply_values": routines[values_routine],
            "part_tokens": self._part_tokens,
            "partials": address(self._partials),
            "partial_bytes": partial_bytes,
            "part_stride": part_stride,
            "reaches": address(self._reaches),
            "masks": address(self._masks),
        }
        for name in ("heads", "kv_heads", "head_dim", "norm_eps", "attention_scale"):
            constants[name] = getattr(config, name)
        scratch_bytes = layout.scratch_bytes(config.head_dim, group, config.vocab_size)
        if net := config.delta_net:
            constants |= _state_constants(net, self.states)
            scratch_bytes = max(
                scratch_bytes, layout.delta_net_scratch_bytes(net.key_dim, net.taps, self.states.line_words)
            )
        for name, value in constants.items():
            self._step[name] = value

        control_bytes = layout.control_bytes(threads, len(self._plan.operations))
        self._control = aligned_zeros(control_bytes // 8, np.int64)
        self._scratch = [aligned_zeros(scratch_bytes, np.uint8) for _ in range(threads)]
        self._gives_logits = config.is_last_stage
        self._board = board
        plan = (address(self._plan.operations), len(self._plan.operations), address(self._step))
        team = (*plan, address(self._control), address(board.slots), board.slot, threads)
        self._arguments = [(*team, address(scratch), rank) for rank, scratch in enumerate(self._scratch)]
        self._work = as_function(routines["step"], len(self._arguments[0]))
        self._wakeups = [threading.Event() for _ in range(threads - 1)]
        for rank, wakeup in enumerate(self._wakeups, start=1):
            threading.Thread(target=self._help, args=(rank, wakeup), name=f"kernel-{rank}", daemon=True).start()

    def forward(
        self, spans: Sequence[Span], requests: Sequence[SampleRequest] = (), received: Logits | None = None
    ) -> Logits | None:
        self._control[layout.INTERRUPTED // 8] = 0
        self._describe(spans)
        if received is not None:
            self._plan.input[: len(received)] = received
        self._step["head"] = records.SCREENED if self._describe_requests(requests) else records.UNSCREENED
        for wakeup in self._wakeups:
            wakeup.set()
        rows = self._step["wanted_rows" if self._gives_logits else "rows"][0]
        return self._plan.output[:rows] if self._work(*self._arguments[0]) else None

    def wait(self) -> None:
        """`forward` has waited."""

    def interrupt(self) -> None:
        """A hybrid model's step would leave its states half updated. It only stops giving way to other workers."""
        self._control[layout.INTERRUPTED // 8] = 1

    @property
    def rescued_tasks(self) -> int:
        """How often a thread has stood in for one that lost its core."""
        return int(self._control[layout.RESCUED // 8])

    def _describe(self, spans: Sequence[Span]) -> None:
        step = flatten(spans, self._run_tokens, self._part_tokens)
        if len(step.tokens) >= len(self._inputs["tokens"]):
            raise ValueError(f"a step of {len(step.tokens)} tokens exceeds this back end's capacity")
        self._step["rows"], self._step["wanted_rows"] = len(step.tokens), len(step.wanted)
        self._step["pieces"] = len(step.piece_runs)
        lists: tuple[list[int], ...] = step
        if self.states.working_blocks:
            self._step["spans"] = len(spans)
            lists += flatten_states(spans)
        for array, values in zip(self._inputs.values(), lists, strict=True):
            array[: len(values)] = values

    def _describe_requests(self, requests: Sequence[SampleRequest]) -> bool:
        """Whether all of them read only the top of their rows."""
        for row, request in enumerate(requests):
            if (reach := screening.reach(request)) is None:
                return False
            self._reaches[row] = reach
            self._masks[row] = (0, 0) if request.allowed is None else (address(request.allowed), len(request.allowed))
        return bool(requests)

    def _help(self, rank: int, wakeup: threading.Event) -> None:
        while wakeup.wait():
            wakeup.clear()
            self._work(*self._arguments[rank])


def _state_constants(net: DeltaNet, states: StateLayout) -> dict[str, int]:
    of_net = {name: getattr(net, name) for name in ("key_heads", "value_heads", "key_dim", "value_dim", "taps")}
    of_layout = {name: getattr(states, name) for name in ("head_lines", "block_lines", "first_journal_line")}
    return of_net | of_layout | {"line_bytes": 4 * states.line_words}
