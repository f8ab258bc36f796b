"""Decides whether a choice whose attempt was lost is tried again."""

from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct, field

from foretype.protocol.errors import Fault, RequestError

SUSPECT_AFTER = 2  # workers that died under it, with no token in between
MAX_ISOLATED_DEATHS = 2
MAX_LOSSES_IN_A_ROW = 16


class LossCause(StrEnum):
    WORKER = "worker"
    SCHEDULER = "scheduler"
    REDIS = "redis"
    UNSERVED = "unserved"
    GAP = "gap"


_WHY_ALL_ARE_LOST = {
    LossCause.WORKER: "its workers keep dying",
    LossCause.SCHEDULER: "the scheduler keeps changing, and its log says why",
    LossCause.REDIS: "this gateway keeps losing Redis, and its log says why",
    LossCause.UNSERVED: "the workers of its model keep leaving",
    LossCause.GAP: "messages keep going missing on their way",
}


class Retries(Struct):
    losses_in_a_row: int = 0  # attempts lost since the last token
    deaths_in_a_row: int = 0  # of those, the ones lost to a worker's death
    isolated_deaths: int = 0  # deaths of a worker that was running nothing else
    lost_workers: list[str] = field(default_factory=list)  # those that died last

    @property
    def is_suspect(self) -> bool:
        """Whether the request itself may be what kills its workers."""
        return self.deaths_in_a_row >= SUSPECT_AFTER

    def note_progress(self) -> None:
        self.losses_in_a_row = 0
        self.deaths_in_a_row = 0

    def note_loss(self, cause: LossCause, dead_workers: Sequence[str], isolated: bool) -> RequestError | None:
        """Returns the error that ends the choice, or None if it is to be submitted again."""
        self.losses_in_a_row += 1
        if dead_workers:
            self.lost_workers = list(dead_workers)
            self.deaths_in_a_row += 1
            if isolated:
                self.isolated_deaths += 1
        if self.isolated_deaths >= MAX_ISOLATED_DEATHS:
            reason = f"{self.isolated_deaths} workers died while running this request alone, so it is not tried again"
            return RequestError(Fault.INTERNAL, reason)
        if self.losses_in_a_row >= MAX_LOSSES_IN_A_ROW:
            reason = f"{MAX_LOSSES_IN_A_ROW} attempts in a row were lost: {_WHY_ALL_ARE_LOST[cause]}"
            return RequestError(Fault.UNAVAILABLE, reason, 1)
        return None
