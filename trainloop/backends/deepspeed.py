"""DeepSpeed ZeRO 1, 2 and 3."""

import copy
import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
from accelerate import DeepSpeedPlugin, InitProcessGroupKwargs
from accelerate.utils import DummyOptim, DummyScheduler
from deepspeed import utils as zero
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from trainloop.backends.base import Backend
from trainloop.backends.ds_config import lookup, resolve_ds_config
from trainloop.backends.ranks import Ranks
from trainloop.config import Config
from trainloop.errors import UsageError
from trainloop.model.placement import Placement, full_shape
from trainloop.optim import BETAS, EPS, adamw, parameter_groups

logger = logging.getLogger(__name__)


@dataclass
class ZeroPlacement(Placement):
    ds_config: dict[str, Any] = field(default_factory=dict)

    def weight_dtype(self, *, frozen: bool) -> torch.dtype:
        return self.compute_dtype  # the engine keeps fp32 master weights of its own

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
    def injecting(self, model: Any) -> Iterator[None]:
        layers = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
        # peft's own way to read partitioned token rows assumes CUDA.
        with (
            self.gathered({parameter: None for layer in layers for parameter in layer.parameters()}),
            patch("peft.tuners.trainable_tokens.layer.check_deepspeed_zero3_enabled", return_value=False),
        ):
            yield

    def gathered(self, parameters: Iterable[nn.Parameter]) -> AbstractContextManager[Any]:
        return deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0)


class DeepSpeed(Backend):
    lockstep = True

    def __init__(self, config: Config, ranks: Ranks, total_steps: int, hidden_size: int) -> None:
        super().__init__(config, ranks, total_steps, hidden_size)
        self.ds = resolve_ds_config(config, ranks.world_size, total_steps, hidden_size, self.device.type == "cuda")
        stage = self.ds["zero_optimization"]["stage"]
        self.name = f"deepspeed-zero{stage}"
        offloaded = lookup(self.ds, "zero_optimization.offload_optimizer.device", "none") != "none"
        shards = {
            "sharded": stage == 3,
            "gathers_per_module": stage == 3,
            "weight_shards": ranks.world_size if stage == 3 else 1,
        }
        shards["optimizer_shards"] = math.inf if offloaded and self.device.type != "cpu" else ranks.world_size
        self.placement = ZeroPlacement(**vars(self.placement) | shards, ds_config=self.ds)
        warnings.filterwarnings("ignore", message="`torch.distributed.* is deprecated")  # DeepSpeed's own calls
        # On CPUs it would compile an all-reduce that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    @contextmanager
    def session(self) -> Iterator[None]:
        with super().session():
            unset_hf_deepspeed_config()  # only what loads inside `placement.loading` is to be partitioned
            yield

    def _environment(self) -> dict[str, str]:
        switches = {
            "ACCELERATE_USE_DEEPSPEED": "true",
            "ACCELERATE_USE_CPU": "false",
            "ACCELERATE_CONFIG_DS_FIELDS": "",
        }
        return super()._environment() | self.ranks.position.variables() | switches

    def _accelerator_options(self) -> dict[str, Any]:
        # Without the backend's name, accelerate takes CPU ranks for separate runs.
        group = InitProcessGroupKwargs(backend=torch.distributed.get_backend())
        plugin = DeepSpeedPlugin(hf_ds_config=copy.deepcopy(self.ds), zero3_init_flag=False)
        return {"mixed_precision": self.config.mx, "deepspeed_plugin": plugin, "kwargs_handlers": [group]}

    def prepare(self, task: nn.Module) -> None:
        if "optimizer" in self.ds:
            groups = parameter_groups(task, self.config.weight_decay)
            parts = [DummyOptim(groups, lr=self.config.peak_lr, weight_decay=self.config.weight_decay)]
        else:
            parts = [adamw(task, self.config)]
        if "scheduler" in self.ds:
            parts.append(DummyScheduler(parts[0]))
        try:
            self.model, *_ = self.accelerator.prepare(task, *parts)
        except (ValueError, TypeError, AssertionError) as error:
            raise UsageError(f"DeepSpeed refuses its config: {error}") from error
        self.optimizer = self.model.optimizer
        if self.placement.sharded:
            _declare_borrowed_weights(task)
        owners = ["DeepSpeed" if block in self.ds else "trainloop" for block in ("optimizer", "scheduler")]
        logger.info("The optimiser is %s's, and the schedule is %s's.", *owners)

    def files(self) -> dict[str, Any]:
        return {"ds_config.json": self.ds}

    def identity(self) -> dict[str, Any]:
        adam = [*lookup(self.ds, "optimizer.params.betas", BETAS), lookup(self.ds, "optimizer.params.eps", EPS)]
        kind = [lookup(self.ds, f"scheduler.{key}", None) for key in ("type", "params.warmup_type")]
        same_as_ours = kind in ([None, None], ["WarmupLR", "linear"], ["WarmupDecayLR", "linear"])
        return {"Adam's betas and eps": adam, "DeepSpeed's own schedule": None if same_as_ours else kind}

    def backward(self, loss: Tensor, last: bool) -> None:
        # Not accelerator.backward, which would also step: the step is timed and checked apart.
        self.model.set_gradient_accumulation_boundary(last)
        self.model.backward(loss * self.ranks.world_size, scale_wrt_gas=False)

    def learning_rate(self, step: int) -> float:
        if "scheduler" not in self.ds:
            return super().learning_rate(step)
        self.model.lr_scheduler.step(step)  # by position, so that skipped updates and resumes cannot shift it
        return self.optimizer.param_groups[0]["lr"]

    def step(self, rate: float) -> float:
        self._set_rate(rate)
        is_first = not self._adam_states()
        self.model.step()
        if is_first and self._adam_states() and hasattr(self.optimizer, "_hp_optimizer_states_linked"):
            # ZeRO 1 and 2 link moments to parameters once the first group has stepped, when the second has none yet.
            self.optimizer._hp_optimizer_states_linked = False
            self.optimizer._lazy_init_hp_params_optimizer_state()
        return float(self.model.get_global_grad_norm()) if self.model.was_step_applied() else math.nan

    def read(self, parameter: nn.Parameter, moment: str | None = None) -> Tensor:
        if not parameter.requires_grad:
            self.model.empty_partition_cache()  # a prefetch may still be under way
            with self.placement.gathered([parameter]):
                return parameter.detach().clone()
        if moment is None:
            return zero.safe_get_full_fp32_param(parameter)
        if not self._adam_states():
            return torch.zeros(full_shape(parameter))
        return zero.safe_get_full_optimizer_state(parameter, moment)

    def write(self, parameter: nn.Parameter, moment: str | None, whole: Tensor) -> None:
        """Weights reach the model at the next step, which copies them from the fp32 masters."""
        if self.placement.sharded:  # its setters for whole tensors forget that the last shard is padded
            shard = _padded_to(whole, self.ranks.world_size).chunk(self.ranks.world_size)[self.ranks.rank]
            if moment is None:
                zero.safe_set_local_fp32_param(parameter, shard)
            else:
                zero.safe_set_local_optimizer_state(parameter, shard, moment)
        elif moment is None:
            zero.safe_set_full_fp32_param(parameter, whole)
        else:
            zero.safe_set_full_optimizer_state(parameter, whole, moment)

    def loss_scale(self) -> dict[str, Any] | None:
        if self.config.mx != "fp16" or not (scaler := self.optimizer.loss_scaler).dynamic:
            return None
        return {"scale": scaler.cur_scale, "good_steps": scaler.cur_iter - scaler.last_overflow_iter - 1}

    def restore_counters(self, applied_updates: int, loss_scale: dict[str, Any] | None) -> None:
        for state in self._adam_states():
            state["step"] = (
                state["step"].fill_(applied_updates) if isinstance(state["step"], Tensor) else applied_updates
            )
        if loss_scale and self.loss_scale():
            scaler = self.optimizer.loss_scaler
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = (
                loss_scale["scale"],
                loss_scale["good_steps"],
                -1,
            )

    def _adam_states(self) -> list[dict[str, Any]]:
        return [state for state in self.optimizer.optimizer.state.values() if state]


def _padded_to(tensor: Tensor, multiple: int) -> Tensor:
    return nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % multiple))


def _declare_borrowed_weights(task: nn.Module) -> None:
    """Some modules read their children's weights without calling them, so ZeRO-3 would not gather those.

    peft also moves the weights of fused experts and their routers into children, for the length of each forward.
    """
    kinds = (
        "ParamWrapper",
        "TrainableTokensWrapper",
        "ModulesToSaveWrapper",
        "Experts",
        "Router",
        "Mixer",
        "GatedDeltaNet",
    )
    for module in task.modules():
        has_bare_factors = any(getattr(module, name, None) for name in ("lora_magnitude_vector", "lora_embedding_A"))
        if type(module).__name__.endswith(kinds) or has_bare_factors:
            for parameter in module.parameters():
                deepspeed.zero.register_external_parameter(module, parameter)
