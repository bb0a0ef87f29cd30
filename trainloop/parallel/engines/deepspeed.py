"""DeepSpeed ZeRO 1, 2 and 3."""

import copy
import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import deepspeed
import torch
from accelerate import DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.utils import DummyOptim, DummyScheduler
from deepspeed import utils as zero
from deepspeed.runtime.config import DeepSpeedConfigError
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from trainloop import compat
from trainloop.config.config import Config
from trainloop.config.deepspeed import lookup
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup, full_shape
from trainloop.optim.optimizers import parameter_groups
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.engines.deepspeed_config import complete_deepspeed_config, sharding_of
from trainloop.parallel.world import World

logger = logging.getLogger(__name__)


@dataclass
class ZeroSetup(DeviceSetup):
    ds_config: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def loading(self) -> Iterator[None]:
        # While this object lives, transformers partitions weights under ZeRO-3 as it loads them.
        signal_to_transformers = HfDeepSpeedConfig(self.ds_config)
        try:
            yield
        finally:
            unset_hf_deepspeed_config()
            del signal_to_transformers

    @contextmanager
    def injecting(self, model: Any, read: Iterable[nn.Parameter]) -> Iterator[None]:
        embeddings = [
            layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None
        ]
        parameters = dict.fromkeys(parameter for layer in embeddings for parameter in layer.parameters())
        with self.gathered(parameters), compat.peft_ignoring_zero3():
            yield

    def gathered(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
        return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0)


class DeepSpeed(Engine):
    lockstep = True
    shards_state = True
    can_discard_gradients = False

    def __init__(
        self, config: Config, world: World, total_steps: int, hidden_size: int, compiles: bool = False
    ) -> None:
        super().__init__(config, world, total_steps, hidden_size, compiles)
        self.ds = complete_deepspeed_config(config, world.size, total_steps, hidden_size, self.device.type == "cuda")
        stage = self.ds["zero_optimization"]["stage"]
        self.name = f"deepspeed-zero{stage}"

        self.setup = ZeroSetup(**vars(self.setup), ds_config=self.ds)
        self.setup.sharding = sharding_of(self.ds, hidden_size)

        warnings.filterwarnings("ignore", message="`torch.distributed.* is deprecated")  # DeepSpeed's own calls
        compat.skip_deepspeeds_shared_memory_operator()

    @contextmanager
    def session(self) -> Iterator[None]:
        with super().session():
            unset_hf_deepspeed_config()  # only what loads inside `setup.loading` is to be partitioned
            yield

    def _environment(self) -> dict[str, str]:
        switches = {
            "ACCELERATE_USE_DEEPSPEED": "true",
            "ACCELERATE_USE_CPU": "false",
            "ACCELERATE_CONFIG_DS_FIELDS": "",
        }
        return super()._environment() | self._rank_variables() | switches

    def _accelerator_options(self) -> dict[str, Any]:
        # Without the backend's name, accelerate takes CPU ranks for separate runs.
        group = InitProcessGroupKwargs(backend=torch.distributed.get_backend())
        plugin = DeepSpeedPlugin(hf_ds_config=copy.deepcopy(self.ds), zero3_init_flag=False)
        handlers = [*self._kwargs_handlers(), group]
        return {"mixed_precision": self.hardware.mx, "deepspeed_plugin": plugin, "kwargs_handlers": handlers}

    def prepare(self, module: nn.Module) -> None:
        try:
            self.model, *_ = self.accelerator.prepare(module, *self._hand_over_optimizer_and_scheduler(module))
        except (ValueError, TypeError, AssertionError, AttributeError, LookupError, DeepSpeedConfigError) as error:
            raise UsageError(f"DeepSpeed refuses its config: {error}") from error
        self.optimizer = self.model.optimizer
        if self.setup.sharded:
            compat.declare_borrowed_weights(module)

    def _hand_over_optimizer_and_scheduler(self, module: nn.Module) -> list[Any]:
        """DeepSpeed builds whichever of the two its config describes, and accelerate wants a dummy in its place."""
        optimizer_owner = "DeepSpeed" if "optimizer" in self.ds else "trainloop"
        scheduler_owner = "DeepSpeed" if "scheduler" in self.ds else "trainloop"
        logger.info("The optimiser is %s's, and the schedule is %s's.", optimizer_owner, scheduler_owner)

        if "optimizer" in self.ds:
            groups = parameter_groups(module, self.optim.weight_decay)
            optimizer = DummyOptim(groups, lr=self.optim.lr, weight_decay=self.optim.weight_decay)
        else:
            optimizer = self.optimizer_spec.build(module)
        if "scheduler" in self.ds:
            return [optimizer, DummyScheduler(optimizer)]
        return [optimizer]  # our schedule is a function of the step, and needs no object

    def _optimized_parameters(self) -> list[nn.Parameter]:
        """Its own groups hold flat fp32 copies. It keeps the originals apart, under a name for each kind of ZeRO."""
        names = ("bit16_groups", "fp16_groups", "bf16_groups")
        groups = next(getattr(self.optimizer, name) for name in names if hasattr(self.optimizer, name))
        return [parameter for group in groups for parameter in group]

    def files(self) -> dict[str, Any]:
        return {"ds_config.json": self.ds}

    def identity(self) -> dict[str, Any]:
        kind = [lookup(self.ds, f"scheduler.{key}", None) for key in ("type", "params.warmup_type")]
        same_as_ours = kind in ([None, None], ["WarmupLR", "linear"], ["WarmupDecayLR", "linear"])
        return super().identity() | {"deepspeed_schedule": None if same_as_ours else kind}

    @contextmanager
    def outside_forward(self) -> Iterator[None]:
        with super().outside_forward(), compat.discovering_borrowed_weights(self.model.module):
            yield

    @contextmanager
    def whole_weights(self, module: nn.Module) -> Iterator[None]:
        self.model.empty_partition_cache()  # a prefetch may still be under way
        with deepspeed.zero.GatheredParameters(list(module.parameters())), compat.without_zero3_hooks(module):
            yield

    def backward(self, loss: Tensor, is_last: bool) -> None:
        # Not accelerator.backward, which would also step: the step is timed and checked apart.
        self.model.set_gradient_accumulation_boundary(is_last)
        self.model.backward(loss * self.world.num_replicas, scale_wrt_gas=False)

    def learning_rate(self, step: int) -> float:
        if "scheduler" not in self.ds:
            return super().learning_rate(step)
        self.model.lr_scheduler.step(step)  # by position, so that skipped updates and resumes cannot shift it
        return self.optimizer.param_groups[0]["lr"]

    def clip_gradients(self) -> None:
        """DeepSpeed clips inside its step, to the `gradient_clipping` of its config."""

    def step(self, lr: float) -> None:
        self._set_learning_rate(lr)
        had_moments = bool(self._optimizer_states())
        self.model.step()
        if self._optimizer_states() and not had_moments:
            compat.relink_adam_moments(self.optimizer)
        norm = self.model.get_global_grad_norm() if self.model.was_step_applied() else math.nan
        self.grad_norm = torch.as_tensor(norm, dtype=torch.float64)

    def read(self, parameter: nn.Parameter, kind: str = "weight") -> Tensor:
        if not parameter.requires_grad:
            self.model.empty_partition_cache()  # a prefetch may still be under way
            with self.setup.gathered([parameter]):
                return parameter.detach().clone()
        if kind == "weight":
            return zero.safe_get_full_fp32_param(parameter)
        if not self._optimizer_states():
            return torch.zeros(full_shape(parameter))
        return zero.safe_get_full_optimizer_state(parameter, kind)

    def span(self, parameter: Any) -> range:
        if self.setup.sharded:  # equal shards, of which the last ones are padded
            size, elements = parameter.ds_tensor.ds_numel, parameter.ds_numel
            return range(min(self.world.rank * size, elements), min((self.world.rank + 1) * size, elements))
        if parameter._hp_mapping is None:  # stages 1 and 2 lay all parameters end to end, and cut that
            return range(0)
        fragment = parameter._hp_mapping.lp_fragment_address
        return range(fragment.start, fragment.start + fragment.numel)

    def read_span(self, parameter: Any, kind: str) -> Tensor:
        """Weights come from the fp32 masters."""
        elements = len(self.span(parameter))
        if kind != "weight" and not self._optimizer_states():
            return torch.zeros(elements)
        if not self.setup.sharded:
            return parameter._hp_mapping.get_hp_fragment(None if kind == "weight" else kind).detach()
        if kind == "weight":
            return zero.safe_get_local_fp32_param(parameter).detach()[:elements]
        return zero.safe_get_local_optimizer_state(parameter, kind)[:elements]

    def write_span(self, parameter: Any, kind: str, values: Tensor) -> None:
        """Weights reach the model at the next step, which copies them from the fp32 masters."""
        if not self.setup.sharded:
            self.read_span(parameter, kind).copy_(values)
            return
        shard = nn.functional.pad(values, (0, parameter.ds_tensor.ds_numel - len(values)))
        if kind == "weight":
            zero.safe_set_local_fp32_param(parameter, shard)
        else:
            zero.safe_set_local_optimizer_state(parameter, shard, kind)

    def loss_scale(self) -> dict[str, Any] | None:
        if self.hardware.mx != "fp16" or not self.optimizer.loss_scaler.dynamic:
            return None
        scaler = self.optimizer.loss_scaler
        return {"scale": scaler.cur_scale, "good_steps": scaler.cur_iter - scaler.last_overflow_iter - 1}

    def set_loss_scale(self, loss_scale: dict[str, Any]) -> None:
        if self.loss_scale():
            scaler = self.optimizer.loss_scaler
            scaler.cur_scale = loss_scale["scale"]
            scaler.cur_iter = loss_scale["good_steps"]
            scaler.last_overflow_iter = -1

    def _lowest_loss_scale(self) -> float:
        return self.optimizer.loss_scaler.min_scale  # an overflow there would end the run
