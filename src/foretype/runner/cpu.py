"""The runner for the CPU kernels. It shares the host's cores with the other workers there, through their board."""

import logging
import threading
import time
from functools import cache

from foretype.kernels.backend import Backend, Capacity
from foretype.kernels.cpu.backend import CpuBackend
from foretype.kernels.cpu.cores import CoreBoard
from foretype.model.checkpoint import Checkpoint
from foretype.model.shards import stage_config
from foretype.protocol.names import Role
from foretype.runner.host import HostRunner
from foretype.runner.plan import StepPlan
from foretype.runner.team import Team
from foretype.startup.resources import usable_cores
from foretype.startup.settings import WorkerSettings, private_folder

log = logging.getLogger(__name__)

_RENEW_S = 0.2
_board_in = cache(CoreBoard)  # a draft model has the slot of the model that it drafts for


class CpuRunner(HostRunner):
    def __init__(self, backend: Backend, capacity: Capacity, board: CoreBoard, team: Team) -> None:
        super().__init__(backend, capacity, team if team.shard.stages > 1 else None, team.is_last_stage)
        self._board = board
        self.shares_device = board.is_shared
        if board.is_shared:
            threading.Thread(target=self._keep_renewing, name="core-board", daemon=True).start()

    def submit(self, plan: StepPlan) -> None:
        super().submit(plan)  # first, as it may wait for the stage before, which needs the cores
        if plan.spans:
            self._board.claim(plan.urgency, plan.prompts_waiting, plan.seconds_per_prompt)

    def rest(self) -> None:
        self._board.rest()

    def should_wait(self, urgency: int, sequences: int, seconds_left: float) -> bool:
        """In a burst of cold prompts, decoding each as it arrives would read the weights for one row at a time.

        Waiting for the next hand-off delays each of `sequences` by one prompt's time. Not waiting delays each of the
        other prompts in line by `seconds_left`.
        """
        prompts, seconds_per_prompt = self._board.longest_line(urgency)
        return sequences * seconds_per_prompt < (prompts - 1) * seconds_left

    def _keep_renewing(self) -> None:
        while True:
            self._board.renew()
            time.sleep(_RENEW_S)


def load_cpu_runner(
    settings: WorkerSettings, role: Role, checkpoint: Checkpoint, capacity: Capacity, team: Team
) -> CpuRunner:
    board = _board_in(private_folder(settings.run_dir), role is Role.DECODE)
    threads = settings.threads or usable_cores()
    if checkpoint.is_quantized and settings.precision == "exact":
        log.warning("--precision exact holds quantized weights in float32, which takes several times their memory")
    stage = stage_config(checkpoint.config, team.shard.stage, team.shard.stages)
    backend = CpuBackend(checkpoint, capacity, settings.cache_dir, board, threads, settings.arithmetic, stage)
    log.info("computing with up to %d thread(s), on %s", threads, backend.instructions)
    return CpuRunner(backend, capacity, board, team)
