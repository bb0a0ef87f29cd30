"""An adapter whose layers are already in a user's model object: peft, transformers or an earlier run put them there."""

import json
import math
from pathlib import Path
from typing import Any, Self

import peft
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from trainloop.errors import UsageError
from trainloop.models.lora.saved import CONFIG, WEIGHTS, SavedAdapter

_INSTEAD = "Save the adapter, and give a freshly loaded model with init_adapter=."


def unwrapped(model: Any) -> Any:
    """The transformers model inside a PeftModel."""
    if not isinstance(model, peft.PeftModel):
        return model
    _check_config(model.peft_config)
    return model.get_base_model()


class InjectedAdapter:
    def __init__(self, holder: Any) -> None:
        """`holder` is the module that peft was given: the whole model or, for a text encoder, its backbone."""
        _check_config(holder.peft_config)
        layers = [module for module in holder.modules() if isinstance(module, BaseTunerLayer)]
        if any(layer.merged or layer.disable_adapters for layer in layers):
            raise UsageError(f"The adapter in model= is merged or switched off. Undo that. {_INSTEAD}")
        self.holder = holder
        self.config = holder.peft_config["default"]
        if not all(self._has_its_scale(layer) for layer in layers if isinstance(layer, LoraLayer)):
            raise UsageError(
                "The adapter in model= has another scale than its config, as after set_scale or an edit of lora_alpha. "
                "No file would keep that. Undo it, and give lora_alpha when you make or load the adapter."
            )
        embeddings = [holder.get_input_embeddings(), holder.get_output_embeddings()]
        are_tied = getattr(holder.config, "tie_word_embeddings", False) and None not in embeddings
        if are_tied and sum(isinstance(layer, ModulesToSaveWrapper) for layer in embeddings) == 1:
            raise UsageError(
                "The embeddings and the head of model= share one weight, and its adapter trains a copy of only one. "
                "List both under modules_to_save, with ensure_weight_tying=True."
            )

    def _has_its_scale(self, layer: LoraLayer) -> bool:
        rank = layer.r["default"]
        divisor = math.sqrt(rank) if self.config.use_rslora else rank
        alphas = [self.config.lora_alpha, *(self.config.alpha_pattern or {}).values()]
        return any(math.isclose(layer.scaling["default"], alpha / divisor) for alpha in alphas)

    @classmethod
    def of(cls, model: nn.Module) -> Self | None:
        if not any(isinstance(module, BaseTunerLayer) for module in model.modules()):
            return None
        holder = next((module for module in model.modules() if "peft_config" in vars(module)), None)
        if holder is None:
            raise UsageError(f"model= has an adapter's layers, but not its config. {_INSTEAD}")
        return cls(holder)

    def weights(self) -> dict[str, Tensor]:
        """As its file has them."""
        embeddings = [self.holder.get_input_embeddings(), self.holder.get_output_embeddings()]
        adapts_embeddings = any(isinstance(layer, LoraLayer) for layer in embeddings)  # on top of any added rows
        state = peft.get_peft_model_state_dict(self.holder, save_embedding_layers=adapts_embeddings)
        return {f"base_model.model.{name}": value.to("cpu", copy=True).contiguous() for name, value in state.items()}

    def is_saved_in(self, folder: str | Path) -> bool:
        try:
            saved = load_file(SavedAdapter(str(folder)).folder / WEIGHTS)
        except UsageError:
            return False
        own = self.weights()
        return saved.keys() <= own.keys() and all(torch.equal(own[name].float(), saved[name].float()) for name in saved)

    def save(self, folder: Path) -> None:
        """Equal adapters give equal files."""
        options = self.config.to_dict() | {"inference_mode": True}
        options["peft_version"] = peft.__version__  # this one has laid the weights out, whichever wrote the config
        (folder / CONFIG).write_text(json.dumps(options, indent=2, sort_keys=True, default=sorted), encoding="utf-8")
        save_file(self.weights(), folder / WEIGHTS, metadata={"format": "pt"})

    def remove(self) -> None:
        """Unlike peft's `unload`, it leaves no trained copy of a module behind."""
        trains = {name for name, parameter in self.holder.named_parameters() if parameter.requires_grad}
        of_adapter = {name for name, _ in self.holder.named_parameters() if "default" in name.split(".")}
        if self.config.bias != "none":  # peft trains some or all of the model's own
            of_adapter |= {name for name in trains if name.endswith("bias")}
        if trains and trains != of_adapter:  # all is frozen in one that was loaded for inference
            raise UsageError(
                f"With an adapter, all of it trains and nothing else. In model= that is not so for "
                f"{min(trains ^ of_adapter)}. List further modules under modules_to_save in the LoraConfig."
            )
        _remove_layers(self.holder)
        del self.holder.peft_config
        if vars(self.holder).pop("_hf_peft_config_loaded", None):  # saving would put peft's prefix on every name
            vars(self.holder).pop("_weight_conversions", None)


def _remove_layers(module: nn.Module) -> None:
    for name, child in module.named_children():
        if isinstance(child, AuxiliaryTrainingWrapper):
            child = child.original_module
        if isinstance(child, BaseTunerLayer):
            child = child.get_base_layer()
        setattr(module, name, child)
        _remove_layers(child)


def _check_config(configs: dict[str, Any]) -> None:
    if list(configs) != ["default"]:
        raise UsageError(
            f"model= has the adapters {', '.join(configs)}, and only one, named default, can train. {_INSTEAD}"
        )
    if configs["default"].peft_type != "LORA":
        raise UsageError(f"model= has a {type(configs['default']).__name__}. Only LoRA adapters can train.")
