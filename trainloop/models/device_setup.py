"""What model code needs to know of the hardware and the engine."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn


@dataclass
class DeviceSetup:
    """The default is a whole model on one device. An engine that partitions weights as they load overrides it."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "no"
    weight_shards: int = 1  # over how many ranks the weights are split
    optimizer_shards: float = 1  # infinite if its state is kept off the device
    sharded: bool = False  # a forward gathers weights, so all ranks must call the same modules equally often
    gathers_per_module: bool = False  # a weight is whole only while its own module runs
    ranks_per_device: int = 1
    memory_limit: float | None = None  # in GB
    world_size: int = 1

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
        return self.compute_dtype if frozen else torch.float32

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

    def injecting(self, model: nn.Module) -> AbstractContextManager[Any]:
        """Inside `loading`, wraps peft's injection of an adapter."""
        return nullcontext()

    def gathered(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
        """Inside `loading`, makes parameters whole so that they can be read and changed."""
        return nullcontext()


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """The shape of the whole parameter, also where ZeRO-3 has partitioned it."""
    return getattr(parameter, "ds_shape", parameter.shape)
