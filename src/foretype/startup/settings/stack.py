"""The settings of `foretype up`."""

from pydantic import Field

from foretype.startup.settings.gateway import GatewaySettings
from foretype.startup.settings.scheduler import SchedulerSettings
from foretype.startup.settings.worker import WorkerSettings


class StackSettings(GatewaySettings, SchedulerSettings, WorkerSettings):
    """`foretype up` hands each setting that was given on to the services."""

    prefill: int = Field(
        1,
        ge=0,
        le=64,
        description="How many prefill workers to start for each model. If you leave it unset, none is started where "
        "GPU memory is too short.",
    )
    decode: int = Field(1, ge=1, le=64, description="How many decode workers to start for each model.")
    workers_only: bool = Field(False, description="Start only workers, and add them to the cluster at --redis-url.")
    redis_port: int | None = Field(
        None, ge=1, le=65535, description="The port of the private Redis. Default: a free one."
    )
