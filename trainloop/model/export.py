"""Writes a model in the form that plain transformers or peft loads."""

import copy
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import peft
from torch import Tensor, nn

from trainloop.model.loading import quiet_transformers


def is_exported(parameter: nn.Parameter, model: Any, with_embeddings: bool) -> bool:
    """An adapter is saved without its base model."""
    if not isinstance(model, peft.PeftModel) or parameter.requires_grad:
        return True
    layers = [model.get_input_embeddings(), model.get_output_embeddings()] if with_embeddings else []
    return any(parameter is own for layer in layers if layer is not None for own in layer.parameters())


def save_model(model: Any, weights: dict[nn.Parameter, Tensor], folder: Path, with_embeddings: bool = False) -> None:
    """`weights` holds the whole value of each exported parameter; the model itself may be sharded."""
    state = {name: weights[p] for name, p in model.named_parameters(remove_duplicate=False) if p in weights}
    with quiet_transformers(), without_importing_deepspeed():
        if isinstance(model, peft.PeftModel):
            model.save_pretrained(folder, state_dict=state, save_embedding_layers=with_embeddings)
        else:
            persistent = model.state_dict().keys()
            state |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name in persistent}
            model.save_pretrained(folder, state_dict=state)


def save_generation_config(model: Any, stop_tokens: list[int], folder: Path) -> None:
    config = copy.deepcopy(model.generation_config)
    config.eos_token_id, config._from_model_config = (
        stop_tokens,
        False,
    )  # else loading derives it from config.json again
    config.to_json_file(folder / "generation_config.json")


def without_importing_deepspeed() -> AbstractContextManager[Any]:
    """Saving asks accelerate to unwrap the model, which would import DeepSpeed merely because it is installed."""
    return patch("accelerate.utils.other.is_deepspeed_available", return_value="deepspeed" in sys.modules)
