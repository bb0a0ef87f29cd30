"""One process. The other backends change only what they must."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import gather_object, is_fp8_available, patch_environment, send_to_device
from torch import Tensor, nn

from trainloop.backends.ranks import Ranks
from trainloop.config import Config
from trainloop.errors import UsageError
from trainloop.model.memory import keep_freed_memory
from trainloop.model.placement import Placement
from trainloop.optim import BETAS, EPS, adamw, learning_rate


def resolve_precision(requested: str, device: torch.device) -> Any:
    if requested == "auto":
        if device.type == "cuda":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "no"
        features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        return "bf16" if features.get("amx_bf16") or features.get("avx512_bf16") else "no"
    if requested in ("fp16", "fp8") and device.type != "cuda":
        raise UsageError(f"--mx {requested} needs a CUDA GPU. Use --mx bf16 or --mx no.")
    if requested == "fp8" and not is_fp8_available():
        raise UsageError("--mx fp8 needs torchao or Transformer Engine: pip install torchao.")
    return requested


class Backend:
    """Runs a task's forward, backward and optimiser step, and reads and writes its state under any sharding."""

    name = "single"
    lockstep = False  # whether all ranks must run equally many micro-batches
    model: Any  # the task, wrapped
    optimizer: Any

    def __init__(self, config: Config, ranks: Ranks, total_steps: int, hidden_size: int) -> None:
        self.config, self.ranks, self.total_steps = config, ranks, total_steps
        self.device = ranks.device
        self._fp32_precision = torch.backends.cuda.matmul.fp32_precision
        self.placement = Placement(
            self.device,
            config.mx,
            ranks_per_device=ranks.position.local_world_size,
            memory_limit=config.memory_limit,
            world_size=ranks.world_size,
        )

    @contextmanager
    def session(self) -> Iterator[None]:
        """accelerate keeps its state in globals and reads the environment; leave both as they were found."""
        variables = self._environment()
        _forget_accelerate_state()
        try:
            with patch_environment(**variables):
                self.accelerator = Accelerator(step_scheduler_with_optimizer=False, **self._accelerator_options())
                yield
        finally:
            torch.backends.cuda.matmul.fp32_precision = self._fp32_precision
            _forget_accelerate_state()

    def _environment(self) -> dict[str, str]:
        variables = {"ACCELERATE_USE_DEEPSPEED": "false", "ACCELERATE_USE_FSDP": "false"}
        variables |= {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "1", "ACCELERATE_TORCH_DEVICE": str(self.device)}
        # Set, so that accelerate leaves the thread count alone.
        variables["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        return variables | (self.ranks.position.variables() if self.ranks.world_size > 1 else {"LOCAL_RANK": "-1"})

    def _accelerator_options(self) -> dict[str, Any]:
        return {"cpu": self.device.type == "cpu", "mixed_precision": self.config.mx}

    def prepare(self, task: nn.Module) -> None:
        task.to(self.device)
        self.model, self.optimizer = self.accelerator.prepare(task, adamw(task, self.config))

    def tune_process(self) -> None:
        """Called after the start-up check, which needs exact products. It lasts until the session ends."""
        if self.config.tf32:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        if self.device.type == "cpu" and "allocator" in self.config.techniques:
            keep_freed_memory()

    def files(self) -> dict[str, Any]:
        """JSON files to keep with the run, by name."""
        return {}

    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged."""
        return {"Adam's betas and eps": [*BETAS, EPS], "DeepSpeed's own schedule": None}

    # One update

    def to_device(self, batch: Any) -> Any:
        return send_to_device(batch, self.device, non_blocking=self.device.type == "cuda")

    def forward(self, batch: Any) -> dict[str, Tensor]:
        return self.model(batch)

    def outside_forward(self) -> AbstractContextManager[Any]:
        """Inside, all ranks may run the task's submodules directly, without gradients."""
        return self.placement.autocast()

    def backward(self, loss: Tensor, last: bool) -> None:
        """The gradient is to be the sum of `loss` over micro-batches and ranks. Backends average over ranks."""
        self.accelerator.backward(loss * self.ranks.world_size)

    def reduce_gradients(self) -> None:
        """Called once, after the last backward."""

    def discard_gradients(self) -> None:
        self.optimizer.zero_grad()

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.config, step, self.total_steps)

    def step(self, rate: float) -> float:
        """Clip, update and clear. Returns the norm before clipping; if that is not finite, nothing was changed."""
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for parameter in parameters:
            if parameter.grad is None:  # it steps with zeros, as it does inside a flat shard
                parameter.grad = torch.zeros_like(parameter)
        norm = self._clip(parameters, self.config.max_grad_norm or math.inf)
        self._set_rate(rate)
        if (
            math.isfinite(norm) or self.accelerator.scaler is not None
        ):  # the scaler skips by itself, and must learn of it
            self.optimizer.step()
        self.discard_gradients()
        return norm

    def _clip(self, parameters: list[nn.Parameter], limit: float) -> float:
        return float(self.accelerator.clip_grad_norm_(parameters, limit))

    def _set_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    # Between ranks

    def gather(self, values: dict[str, Any]) -> dict[str, list[float]]:
        """Each number from every rank, in rank order."""
        if self.ranks.world_size == 1:
            return {name: [float(value)] for name, value in values.items()}
        own = torch.tensor([[float(value) for value in values.values()]], dtype=torch.float64, device=self.device)
        return dict(zip(values, self.accelerator.gather(own).T.tolist(), strict=True))

    def gather_lists(self, items: list[Any]) -> list[Any]:
        return gather_object(items) if self.ranks.world_size > 1 else items

    # State. All ranks call these together; `moment` names a tensor of the optimiser's, or is None for the weight.

    def read(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        """The whole tensor."""
        return self._stored(parameter, moment)

    def write(self, parameter: nn.Parameter, moment: str | None, whole: Tensor) -> None:
        self._stored(parameter, moment).copy_(whole)

    def _stored(self, parameter: nn.Parameter, moment: str | None) -> Tensor:
        if moment is None:
            return parameter.detach()
        state = self.optimizer.state.get(parameter)
        return state[moment] if state else torch.zeros_like(parameter)  # no update has been applied yet

    def loss_scale(self) -> dict[str, Any] | None:
        """The state of fp16's loss scaling."""
        scaler = self.accelerator.scaler
        return scaler and {"scale": scaler.get_scale(), "good_steps": scaler.state_dict()["_growth_tracker"]}

    def restore_counters(self, applied_updates: int, loss_scale: dict[str, Any] | None) -> None:
        for state in self.optimizer.state.values():
            state["step"].fill_(applied_updates)
        if loss_scale and (scaler := self.accelerator.scaler):
            saved = {"scale": loss_scale["scale"], "_growth_tracker": loss_scale["good_steps"]}
            scaler.load_state_dict(scaler.state_dict() | saved)


def _forget_accelerate_state() -> None:
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
