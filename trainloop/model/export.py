"""Writes a model in the form that plain transformers or peft loads."""

from pathlib import Path
from typing import Any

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
    with quiet_transformers():
        if isinstance(model, peft.PeftModel):
            model.save_pretrained(folder, state_dict=state, save_embedding_layers=with_embeddings)
            (folder / "README.md").unlink(missing_ok=True)  # peft's blank form
        else:
            persistent = model.state_dict().keys()
            state |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name in persistent}
            model.save_pretrained(folder, state_dict=state)
