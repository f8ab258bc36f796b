"""The scheduler's settings."""

from typing import Literal

from pydantic import Field

from foretype.startup.settings.common import InnerSettings


class SchedulerSettings(InnerSettings):
    disaggregation: Literal["auto", "always"] = Field(
        "auto",
        description="Which prompts go through a prefill worker. With auto, a prompt that a decode worker has mostly "
        "cached goes straight there. With always, all go through prefill.",
    )
    direct_tail_tokens: int = Field(
        96,
        ge=0,
        description="A prompt goes straight to a decode worker that has all but this many of its tokens cached.",
    )
    max_batch_size: int = Field(
        16, ge=1, description="The most requests that the scheduler sends to a worker in one batch."
    )
    max_batch_tokens: int = Field(
        2048, ge=1, description="The most uncached prompt tokens that the scheduler sends to a worker in one batch."
    )
    max_batch_delay_ms: float = Field(
        10.0,
        ge=0,
        description="Milliseconds that the scheduler waits for a batch to fill. It does not wait if a worker is idle.",
    )
    order: Literal["deadline", "fifo", "sjf"] = Field(
        "deadline",
        description="The order of one tenant's requests of one priority: nearest deadline first, first in first out, "
        "or shortest job first.",
    )
    max_queue: int = Field(1024, ge=1, description="The most requests that may wait for one model, in each partition.")
    max_queue_wait_s: float = Field(120.0, gt=0, description="Seconds in the queue after which a request is refused.")
