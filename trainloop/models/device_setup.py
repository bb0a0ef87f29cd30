"""What model code needs to know of the hardware and the engine."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from trainloop.models.fast.graphs import Graphs
from trainloop.models.sequence_group import SequenceGroup


@dataclass(frozen=True)
class Sharding:
    """What an engine divides among the ranks, or keeps off the device."""

    kind: str = "none"  # or fsdp, zero1, zero2, zero3
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    bucket_size: int = 0  # how many gradients are reduced at once


@dataclass
class DeviceSetup:
    """The default is a whole model on one device. An engine that partitions weights as they load overrides it."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "no"
    sharding: Sharding = field(default_factory=Sharding)
    ranks_per_device: int = 1
    memory_limit: float | None = None  # in GB
    world_size: int = 1
    sequence_group: SequenceGroup | None = None
    deterministic: bool = False
    optimizer_bytes: float = 0  # of state, for each trained number
    optimizer_bytes_elsewhere: float = 0
    compiles: bool = False  # whether the run is to try
    graphs: Graphs = field(default_factory=Graphs)

    @property
    def ranks_per_row(self) -> int:
        return self.sequence_group.size if self.sequence_group else 1

    @property
    def sharded(self) -> bool:
        """Whether a forward gathers weights, so that all ranks must call the same modules equally often."""
        return self.sharding.kind in ("fsdp", "zero3")

    @property
    def gathers_per_module(self) -> bool:
        """Whether a weight is whole only while its own module runs."""
        return self.sharding.kind == "zero3"

    @property
    def is_planned(self) -> bool:
        """Whether it describes a GPU that this machine does not have."""
        return self.device.type == "cuda" and not torch.cuda.is_available()

    @property
    def can_try_and_see(self) -> bool:
        """Whether too large a micro-batch only raises an error, after which this rank can try again by itself."""
        is_alone = self.sharding.kind == "none" and self.sequence_group is None
        return self.device.type == "cuda" and self.memory_limit is None and is_alone

    @property
    def has_flash_attention(self) -> bool:
        """It came with the same GPUs as bf16, so a plan for fp16 is taken to be for older ones."""
        if self.device.type != "cuda" or self.precision == "no":
            return False
        return self.precision != "fp16" if self.is_planned else torch.cuda.get_device_capability(self.device) >= (8, 0)

    @property
    def compute_dtype(self) -> torch.dtype:
        return {"no": torch.float32, "fp16": torch.float16}.get(self.precision, torch.bfloat16)

    @property
    def memory(self) -> int:
        """Bytes for one rank. It is the total, not what is free, so that every run on a machine chooses alike."""
        if self.memory_limit:
            return int(1e9 * self.memory_limit)
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        total = psutil.virtual_memory().total
        container = Path("/sys/fs/cgroup/memory.max")
        if container.is_file() and (limit := container.read_text().strip()).isdigit():
            total = min(total, int(limit))
        return total // self.ranks_per_device

    def weight_dtype(self, *, frozen: bool) -> torch.dtype:
        """Trained weights are fp32 whatever the checkpoint holds: bf16 would round small updates away."""
        has_master_weights = self.sharding.kind.startswith("zero")  # in fp32, apart from the model
        return self.compute_dtype if frozen or has_master_weights else torch.float32

    def dtype_in_forward(self) -> torch.dtype:
        """Of a trained weight as the model sees it. FSDP casts it while gathering."""
        return self.compute_dtype if self.sharding.kind == "fsdp" else self.weight_dtype(frozen=False)

    def cast_trained_weights(self, model: nn.Module) -> None:
        """peft leaves saved modules and biases in the frozen weights' type."""
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(self.weight_dtype(frozen=False))

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.compute_dtype, enabled=self.precision != "no")

    def loading(self) -> AbstractContextManager[Any]:
        """Wraps the loading of the model that will be trained."""
        return nullcontext()

    def keep_own_part(self, weight: nn.Parameter) -> None:
        """Called with each large weight of a 4-bit model as it is loaded, which happens outside `loading`."""

    def injecting(self, model: nn.Module, read: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
        """Inside `loading`, wraps peft's injection of an adapter, which reads the weights in `read`."""
        return nullcontext()

    def gathered(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
        """Inside `loading`, makes parameters whole so that they can be read and changed."""
        return nullcontext()


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} {torch.cpu.get_capabilities().get('cpu_name')}"


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """The shape of the whole parameter, also where ZeRO-3 has partitioned it."""
    return getattr(parameter, "ds_shape", parameter.shape)
