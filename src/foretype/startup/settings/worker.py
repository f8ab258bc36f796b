"""The settings of prefill and decode workers."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, NonNegativeInt, SecretStr, StringConstraints, model_validator

from foretype.model.arithmetic import Arithmetic, Precision, Quantize
from foretype.protocol.errors import StartupError
from foretype.startup.settings.common import Host, InnerSettings, ModelSettings
from foretype.startup.settings.folders import default_run_dir

GpuName = Annotated[str, StringConstraints(pattern="^(GPU|MIG)-")]


def _check_device(device: object) -> object:
    if not re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", str(device)):
        raise ValueError("give a number from 0, or a GPU-... or MIG-... as nvidia-smi -L lists them")
    return device


class WorkerSettings(ModelSettings, InnerSettings):
    backend: Literal["auto", "cpu", "cuda", "reference", "transformers"] = Field(
        "auto",
        description="The code that runs the model. auto is cuda where there is a GPU and otherwise cpu, or "
        "transformers for a model family that those two lack. reference is plain PyTorch.",
    )
    precision: Precision = Field(
        "fast",
        description="The arithmetic of the cpu back end. fast multiplies 16-bit integers, and exact uses float32.",
    )
    quantize: Quantize = Field(
        "none",
        description="Round the weights to fewer bits as they load, which saves memory and costs some accuracy. int4 "
        "is only for CPUs with --precision fast.",
    )
    device: Annotated[NonNegativeInt | GpuName, BeforeValidator(_check_device)] = Field(
        0,
        description="The worker's GPU or MIG slice, as a number or as a UUID from nvidia-smi -L. Where several are "
        "used, this is the first.",
    )
    tensor_parallel: int = Field(
        1,
        ge=1,
        le=16,
        description="How many GPUs each layer of the model is split over. The worker runs a process for each.",
    )
    pipeline_parallel: int = Field(
        1,
        ge=1,
        le=16,
        description="How many stages the model's layers are divided into. Each stage takes --tensor-parallel GPUs.",
    )
    pipeline_leader: str = Field(
        "",
        description="For a pipeline whose stages you start one by one: the [HOST:]PORT on which the first stage "
        "listens for the others. HOST defaults to 127.0.0.1. Default: the worker starts all its stages on its own "
        "host.",
    )
    node_rank: int = Field(
        0,
        ge=0,
        description="With --pipeline-leader: the number of this stage. Stage 0 is the worker that joins the cluster.",
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto",
        description="The number type of the cuda and reference back ends. auto is a 16-bit type on a GPU, and "
        "otherwise float32.",
    )
    kv_dtype: Literal["auto", "fp8"] = Field(
        "auto",
        description="The number type of the KV cache in the cuda and reference back ends. auto is --dtype, and fp8 "
        "takes half the memory of a 16-bit type.",
    )
    gpu_memory_fraction: float = Field(
        0.9,
        gt=0,
        le=1,
        description="The fraction of its GPU's or MIG slice's memory that a worker may use. `up` divides it among "
        "the workers on one GPU.",
    )
    cuda_graphs: bool = Field(True, description="Run steps as CUDA graphs, which launch faster.")
    threads: int | None = Field(
        None,
        ge=1,
        description="The most threads that a worker computes with. Default: the number of cores that it may use.",
    )
    max_context: int | None = Field(
        None, ge=2, description="The most tokens in a prompt and its answer together. Default: the model's own limit."
    )
    kv_cache_tokens: int | None = Field(
        None,
        ge=2,
        description="The size of a worker's KV cache, in tokens. Default: on a GPU, what fits in the free memory. On "
        "a CPU, the tokens that would fill a fifth of the memory in float32, up to 4 GiB for a decode worker and "
        "256 MiB for a prefill worker, but at least one full context if that fits in a third. With --precision fast "
        "they take about half of that memory.",
    )
    kv_idle_s: float = Field(
        600.0,
        ge=0,
        description="Seconds after which a worker on a CPU drops unused KV from its cache and frees the memory. 0 "
        "keeps it.",
    )
    kv_host_mb: int | None = Field(
        None,
        ge=0,
        description="MiB of host memory in which a decode worker keeps what no longer fits in its KV cache. 0 turns "
        "that off. Default: 0 on a CPU. On a GPU, a sixteenth of the host's memory, but at most 4 GiB and half of "
        "what is free.",
    )
    max_running: int | None = Field(
        None,
        ge=1,
        description="The most sequences that a worker runs at once. Default: 32 on a CPU, and 16 to 256 on a GPU, "
        "depending on its memory.",
    )
    step_tokens: int | None = Field(
        None,
        ge=1,
        description="The most tokens that a worker computes in one step. A longer prompt takes several steps. "
        "Default: 128 on a CPU, and 256 to 2048 on a GPU, depending on its memory.",
    )
    batching: Literal["continuous", "static"] = Field(
        "continuous",
        description="With continuous, a request joins the running batch at once. With static, it waits for that "
        "batch to end, which is useful only for comparisons.",
    )
    prefix_cache: bool = Field(True, description="Reuse the cached KV of an earlier prompt that starts the same way.")
    speculate: bool = Field(
        True,
        description="Guess the next tokens and check several in one step (speculative decoding). The guesses come "
        "from the prompt, the request's prediction, earlier suggestions and --draft-model.",
    )
    draft_model: str = Field(
        "",
        description="A small model that guesses the next tokens, used only while that saves time. It needs the "
        "served model's tokenizer, and is written like --model.",
    )
    draft_context: int = Field(
        128,
        ge=16,
        le=8192,
        description="How many tokens from the end of a prompt the draft model reads. It may read up to twice as many.",
    )
    phrases: str = Field(
        "",
        description="Lists of phrases that a request can restrict its answer to, as NAME=FILE, with commas. Decode "
        "workers read the files. Changes to them apply without a restart.",
    )
    stream_interval_ms: float = Field(
        40.0,
        ge=0,
        description="Milliseconds between the updates of a streamed answer. Its first and last tokens are sent at "
        "once. 0 sends an update after every step.",
    )
    transport: str = Field(
        "auto",
        description="The ways to move KV from a prefill worker to a decode worker, in the order to try them, with "
        "commas: cuda-ipc, nccl, shm, tcp, gloo. auto picks the best one that works.",
    )
    handoff_host: Host = Field(
        "127.0.0.1",
        description="The address at which other workers reach this one. auto is the address from which this host "
        "reaches Redis. An address beyond loopback needs --cluster-secret or a shared --run-dir.",
    )
    handoff_port: int = Field(
        0,
        ge=0,
        le=65535,
        description="The port on which a prefill worker hands off KV. 0 picks a free one. `up` gives its workers "
        "consecutive ports from this one.",
    )
    handoff_lease_s: float = Field(
        30.0, gt=0, description="Seconds that a prefill worker keeps KV for a decode worker that has not fetched it."
    )
    cluster_secret: SecretStr | None = Field(
        None,
        description="A secret that all workers share. A worker must prove that it knows it before it gets any KV. "
        "Default: a random one, which the workers of one --run-dir share.",
    )
    hang_s: float = Field(
        10.0, gt=0, description="A worker exits if a step takes this many seconds and is also far slower than usual."
    )
    run_dir: Path = Field(
        default_factory=default_run_dir,
        description="The folder for the sockets and files that the workers of one host share. Default: foretype-UID "
        "in the temporary folder; `up` makes a new one.",
    )
    cache_dir: Path = Field(
        default_factory=lambda: Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "foretype",
        description="The folder for packed weights and compiled kernels. It is safe to delete. Default: foretype in "
        "$XDG_CACHE_HOME, or ~/.cache/foretype.",
    )

    @model_validator(mode="after")
    def _check_pipeline(self) -> Self:
        if self.node_rank and not self.pipeline_leader:
            raise StartupError("--node-rank needs --pipeline-leader, the address of the stage with --node-rank 0")
        if self.pipeline_leader and self.pipeline_parallel == 1:
            raise StartupError("--pipeline-leader needs --pipeline-parallel 2 or more")
        if self.node_rank >= self.pipeline_parallel:
            raise StartupError(f"--node-rank must be less than --pipeline-parallel {self.pipeline_parallel}")
        if self.pipeline_leader:
            _split_leader(self.pipeline_leader)
        return self

    @property
    def leader_address(self) -> tuple[str, int]:
        return _split_leader(self.pipeline_leader)

    @property
    def ranks(self) -> int:
        """The worker's processes, in all its stages."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def local_ranks(self) -> int:
        """Those of them that this command runs."""
        return self.tensor_parallel if self.pipeline_leader else self.ranks

    @property
    def has_draft_model(self) -> bool:
        return bool(self.draft_model) and self.speculate

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.precision, self.quantize)


def _split_leader(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}" if ":" in address else f"//:{address}")
        if parts.port:
            return parts.hostname or "127.0.0.1", parts.port
    raise StartupError(f"--pipeline-leader must be HOST:PORT or PORT, not {address}")
