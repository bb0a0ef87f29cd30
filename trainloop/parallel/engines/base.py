"""The engine for one process. The others change only what they must."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import AORecipeKwargs, patch_environment, send_to_device
from torch import Tensor, nn

from trainloop import compat
from trainloop.config.config import Config
from trainloop.errors import TrainingError, UsageError, abridge
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.experts import set_looping
from trainloop.models.memory.allocator import keep_freed_memory, return_freed_memory, use_expandable_segments
from trainloop.optim.optimizers import choose_optimizer, learning_rate
from trainloop.parallel.devices import repeatable_kernels
from trainloop.parallel.world import World


class Engine:
    """Wraps a module; runs its forward, backward and step; and reads and writes its state under any sharding."""

    name = "single"
    lockstep = False  # whether all ranks must run equally many micro-batches
    shards_state = False  # whether each rank updates only a part of the weights
    can_discard_gradients = True  # without taking a step
    model: Any  # the module, wrapped
    optimizer: Any
    # Of the last step, before clipping. If it is not finite, that step changed nothing. Reading it waits for a GPU.
    grad_norm: Tensor

    def __init__(
        self, config: Config, world: World, total_steps: int, hidden_size: int, compiles: bool = False
    ) -> None:
        self.optim = config.optim
        self.optimizer_spec = choose_optimizer(config)
        self.hardware = config.hardware
        self.world = world
        self.device = world.device
        self.total_steps = total_steps
        self.setup = DeviceSetup(
            self.device,
            self.hardware.mx,
            ranks_per_device=world.position.local_world_size,
            memory_limit=self.hardware.memory_limit,
            world_size=world.size,
            sequence_group=world.sequence_group,
            deterministic=self.hardware.deterministic,
            compiles=compiles,
            optimizer_bytes=self.optimizer_spec.state_bytes,
            optimizer_bytes_elsewhere=self.optimizer_spec.state_bytes_elsewhere,
        )

    @contextmanager
    def session(self) -> Iterator[None]:
        """accelerate keeps its state in globals and reads the environment; leave both as they were found."""
        fp32_precision = torch.backends.cuda.matmul.fp32_precision
        has_cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and few batches repeat one
        compat.reset_accelerate_state()
        if self.device.type == "cuda" and "allocator" in self.hardware.techniques:  # before any weight is loaded
            use_expandable_segments(self.device)
        try:
            with patch_environment(**self._environment()), repeatable_kernels(self.hardware.deterministic):
                self.accelerator = Accelerator(step_scheduler_with_optimizer=False, **self._accelerator_options())
                yield
        finally:
            self.setup.graphs.clear()
            set_looping(False)
            torch.backends.cuda.matmul.fp32_precision = fp32_precision
            torch.backends.cuda.enable_cudnn_sdp(has_cudnn_attention)
            compat.reset_accelerate_state()

    def _environment(self) -> dict[str, str]:
        variables = {
            "ACCELERATE_USE_DEEPSPEED": "false",
            "ACCELERATE_USE_FSDP": "false",
            "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "1",
            "ACCELERATE_TORCH_DEVICE": str(self.device),
            "OMP_NUM_THREADS": str(torch.get_num_threads()),  # set, so that accelerate leaves it alone
        }
        if self.world.size == 1:
            return variables | {"LOCAL_RANK": "-1"}
        return variables | self._rank_variables()

    def _rank_variables(self) -> dict[str, str]:
        """The libraries take LOCAL_RANK for the GPU's index. It is not, where each rank sees only its own GPU."""
        position = self.world.position
        if self.device.type == "cuda":
            position = replace(position, local_rank=self.device.index or 0)
        return position.variables()

    def _accelerator_options(self) -> dict[str, Any]:
        return {
            "cpu": self.device.type == "cpu",
            "mixed_precision": self.hardware.mx,
            "kwargs_handlers": self._kwargs_handlers(),
        }

    def _kwargs_handlers(self) -> list[Any]:
        if self.hardware.mx != "fp8":
            return []
        # By default torchao would put new weights into the model, which the optimiser does not hold.
        return [AORecipeKwargs(enable_fsdp_float8_all_gather=False)]

    def prepare(self, module: nn.Module) -> None:
        module.to(self.device)
        self.model, self.optimizer = self.accelerator.prepare(module, self.optimizer_spec.build(module))

    def check_prepared(self, module: nn.Module) -> None:
        """Call it after `prepare`, in which the libraries may swap layers and weights."""
        has_fp8_layers = any(type(layer).__module__.startswith("torchao.") for layer in module.modules())
        if self.hardware.mx == "fp8" and not has_fp8_layers:
            raise UsageError("--mx fp8 finds no layer of this model that it can run in fp8. Use --mx bf16.")

        trained = {parameter: name for name, parameter in module.named_parameters() if parameter.requires_grad}
        held = set(self._optimized_parameters())
        if held != trained.keys():
            missing = abridge(name for parameter, name in trained.items() if parameter not in held)
            raise TrainingError(
                f"Under {self.name} and --mx {self.hardware.mx}, the optimiser does not hold exactly the weights that "
                f"train. It lacks {missing or 'none'}, and holds {len(held - trained.keys())} others. "
                "Try another --mx or another backend."
            )

    def _optimized_parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def tune_process(self, memory_is_tight: bool) -> None:
        """Called after the start-up check, which needs exact products. It lasts until the session ends."""
        if self.hardware.tf32:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        if self.device.type == "cpu" and "allocator" in self.hardware.techniques:
            if memory_is_tight or self.shards_state:
                return_freed_memory()
            else:
                keep_freed_memory()

    def files(self) -> dict[str, Any]:
        """JSON files to keep with the run, by name."""
        return {}

    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged."""
        return self.optimizer_spec.identity() | {"deepspeed_schedule": None}

    # One update

    def passes_to_run(self, own: int, most_on_any_rank: int | None = None) -> int:
        """How many forwards a rank must run that has `own` of its own. All ranks call it together."""
        if not self.lockstep:
            return own
        return self.world.max(own) if most_on_any_rank is None else most_on_any_rank

    @property
    def can_retry(self) -> bool:
        """Whether one rank can run a forward again by itself."""
        return not (self.lockstep or self.world.sequence_group)

    def to_device(self, batch: Any) -> Any:
        return send_to_device(batch, self.device, non_blocking=self.device.type == "cuda")

    def forward(self, batch: Any) -> dict[str, Tensor]:
        with self.world.deadline():
            return self._forward(batch)

    def _forward(self, batch: Any) -> dict[str, Tensor]:
        return self.model(batch)

    def outside_forward(self) -> AbstractContextManager[Any]:
        """Inside, all ranks may run the wrapped module's submodules directly, without gradients."""
        return self.setup.autocast()

    def whole_weights(self, module: nn.Module) -> AbstractContextManager[Any]:
        """Inside it and `outside_forward`, the submodule needs no other rank. All ranks enter and leave it together."""
        return nullcontext()

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """We want the sum of `loss` over micro-batches and replicas, but the libraries average over ranks."""
        self.accelerator.backward(loss * self.world.num_replicas)

    def reduce_gradients(self) -> None:
        """Called once, after the last backward."""

    def discard_gradients(self) -> None:
        # A CUDA graph adds to them where they are.
        self.optimizer.zero_grad(set_to_none=not self.setup.graphs.hold_memory)

    def clip_gradients(self) -> None:
        parameters = self._optimized_parameters()
        for parameter in parameters:
            if parameter.grad is None:  # it steps with zeros, as it does inside a flat shard
                parameter.grad = torch.zeros_like(parameter)
        self.grad_norm = self._clip(parameters, self.optim.max_grad_norm or math.inf)

    def learning_rate(self, step: int) -> float:
        return learning_rate(
            step,
            self.total_steps,
            self.optim.lr,
            warmup_steps=self.optim.warmup_length(self.total_steps),
            lr_scheduler=self.optim.lr_scheduler,
            min_lr=self.optim.min_lr,
            decay_ratio=self.optim.decay_ratio,
        )

    def step(self, lr: float) -> None:
        """Update the weights, unless the gradient is not finite, and clear the gradients."""
        self._set_learning_rate(lr)
        if self.accelerator.scaler is not None:  # it skips by itself, and must learn of the overflow
            self.optimizer.step()
        else:
            self.optimizer_spec.step_unless(self._bare_optimizer(), skip=~self.grad_norm.isfinite())
        self.discard_gradients()

    def _bare_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's wrapper, if there is one

    def retry_after_overflow(self, first_scale: dict[str, Any] | None) -> bool:
        """Whether fp16's loss scale may be why the last step was skipped. If so, it has been lowered."""
        loss_scale = self.loss_scale()
        if first_scale is None or loss_scale is None or math.isfinite(self.grad_norm):
            return False
        if loss_scale["scale"] > self._lowest_loss_scale():
            return True
        self.set_loss_scale(first_scale)  # the scale was not to blame
        return False

    def _lowest_loss_scale(self) -> float:
        return 1.0

    def _clip(self, parameters: list[nn.Parameter], max_norm: float) -> Tensor:
        return self.accelerator.clip_grad_norm_(parameters, max_norm)

    def _set_learning_rate(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("share_of_lr", 1)

    # State. `kind` is "weight", or one of the optimiser's `state_names`.

    def read(self, parameter: nn.Parameter, kind: str = "weight") -> Tensor:
        """The whole tensor. All ranks call it together."""
        return self._stored(parameter, kind)

    def span(self, parameter: nn.Parameter) -> range:
        """Which elements of the flattened parameter this rank updates."""
        return range(parameter.numel())

    def read_span(self, parameter: nn.Parameter, kind: str) -> Tensor:
        return self._stored(parameter, kind)

    def write_span(self, parameter: nn.Parameter, kind: str, values: Tensor) -> None:
        stored = self._stored(parameter, kind)
        stored.copy_(values.view(stored.shape))

    def _stored(self, parameter: nn.Parameter, kind: str) -> Tensor:
        if kind == "weight":
            return parameter.detach()
        state = self.optimizer.state.get(parameter)
        if not state:  # no update has been applied yet
            return torch.zeros_like(parameter)
        return state[kind]

    def loss_scale(self) -> dict[str, Any] | None:
        """The state of fp16's loss scaling."""
        scaler = self.accelerator.scaler
        if scaler is None:
            return None
        return {"scale": scaler.get_scale(), "good_steps": scaler.state_dict()["_growth_tracker"]}

    def set_loss_scale(self, loss_scale: dict[str, Any]) -> None:
        scaler = self.accelerator.scaler
        if scaler is not None:
            scaler.load_state_dict(
                scaler.state_dict() | {"scale": loss_scale["scale"], "_growth_tracker": loss_scale["good_steps"]}
            )

    def set_step_count(self, applied_updates: int) -> None:
        self.optimizer_spec.set_step_count(self._optimizer_states(), applied_updates)

    def _optimizer_states(self) -> list[dict[str, Any]]:
        return [state for state in self._bare_optimizer().state.values() if state]
