"""Writes a model in the form that plain transformers or peft loads."""

import copy
import shutil
from pathlib import Path
from typing import Any

import peft
import transformers
from torch import Tensor, nn

from trainloop import compat
from trainloop.models.loading import Source, quiet_transformers
from trainloop.models.portable import make_config_portable
from trainloop.models.towers import PROCESSOR_FILES, has_tower


def is_exported(parameter: nn.Parameter, model: Any, with_embeddings: bool) -> bool:
    """An adapter is saved without its base model."""
    if not isinstance(model, peft.PeftModel) or parameter.requires_grad:
        return True
    if not with_embeddings:
        return False
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    return any(parameter is candidate for layer in layers for candidate in layer.parameters())


def save_model(
    model: Any, weights: dict[nn.Parameter, Tensor], source: Source, folder: Path, with_embeddings: bool = False
) -> None:
    """`weights` holds the whole value of each exported parameter; the model itself may be sharded."""
    if isinstance(model, peft.PeftModel):
        state = {name: weights[p] for name, p in model.named_parameters(remove_duplicate=False) if p in weights}
        with quiet_transformers(), compat.without_importing_deepspeed():
            model.save_pretrained(folder, state_dict=state, save_embedding_layers=with_embeddings)
        return

    if model.can_generate():
        model = with_tower(model, source)
    dtype = next(iter(weights.values())).dtype
    for parameter in model.parameters():
        if parameter not in weights:  # of a tower that was not loaded for training
            parameter.data = parameter.data.to(dtype)
    state = {name: weights.get(p, p.data) for name, p in model.named_parameters(remove_duplicate=False)}
    persistent = model.state_dict().keys()
    state |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name in persistent}
    with quiet_transformers(), compat.without_importing_deepspeed():
        model.save_pretrained(folder, state_dict=state)
    make_config_portable(folder)
    copy_processor(source, folder)


def save_generation_config(model: Any, stop_tokens: list[int], folder: Path) -> None:
    config = copy.deepcopy(model.generation_config)
    config.eos_token_id = stop_tokens
    compat.mark_as_edited(config)
    config.to_json_file(folder / "generation_config.json")


def with_tower(model: Any, source: Source) -> Any:
    """`model` itself or, if it is only the text part of its source, the whole model around its layers."""
    if has_tower(model.config) or not has_tower(source.config):
        return model
    whole_source = copy.copy(source)
    whole_source.auto_class = transformers.AutoModelForImageTextToText
    whole = whole_source.weights(source.config.dtype or model.dtype)  # as stored, so that its text part is never read
    decoder_name = next(name for name, module in whole.named_modules() if module is whole.get_decoder())
    whole.set_submodule(decoder_name, model.get_decoder())
    whole.set_output_embeddings(model.get_output_embeddings())
    whole.config.text_config = copy.deepcopy(model.config)
    whole.config.tie_word_embeddings = model.config.tie_word_embeddings
    whole.generation_config = model.generation_config
    return whole


def copy_processor(source: Source, folder: Path) -> None:
    """As files, because building a processor needs the image libraries."""
    if has_tower(source.config):
        for name in PROCESSOR_FILES:
            if path := source.find_file(name):
                shutil.copyfile(path, folder / name)
