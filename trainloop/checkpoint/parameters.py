"""Which of a task's parameters a checkpoint holds, and under which keys."""

import re
from pathlib import Path

from torch import nn

from trainloop.checkpoint.tensors import TensorReader, stable_key
from trainloop.errors import UsageError, abridge
from trainloop.models.device_setup import full_shape
from trainloop.models.pretrained import PretrainedModel
from trainloop.models.towers import tower_pattern


def trained_parameters(task: nn.Module) -> dict[str, nn.Parameter]:
    """By their keys in a checkpoint: a pretrained model's are `model.…`, under whatever name the task keeps it."""
    owners = [name for name, child in task.named_children() if isinstance(child, PretrainedModel)]
    names = {name: parameter for name, parameter in task.named_parameters() if parameter.requires_grad}
    keys: dict[str, nn.Parameter] = {}
    for name, parameter in names.items():
        owner, _, rest = name.partition(".")
        is_taken = rest in names or rest in keys
        keys[rest if owner in owners and not is_taken else name] = parameter
    return {stable_key(key): parameter for key, parameter in keys.items()}


def open_for(task: nn.Module, folder: Path) -> TensorReader:
    """Refuses a checkpoint that holds other parameters than the task trains."""
    saved = TensorReader(folder)
    expected = {key: list(full_shape(parameter)) for key, parameter in trained_parameters(task).items()}
    # Early runs counted a tower among the trained parameters, although it never got a gradient.
    towers = [
        tower_pattern(child.blueprint.skeleton) for child in task.children() if isinstance(child, PretrainedModel)
    ]
    in_towers = {key for key in saved.shapes for tower in towers if tower and re.fullmatch(rf"model\.{tower}", key)}
    differences = [
        f"{key} (saved: {saved.shapes.get(key, 'none')}, needed: {expected.get(key, 'none')})"
        for key in sorted(saved.shapes.keys() - in_towers | expected.keys())
        if saved.shapes.get(key) != expected.get(key)
    ]
    if differences:
        raise UsageError(
            f"{folder} does not hold the parameters that this run trains: "
            f"{abridge(differences, 4)}. Use the model and the LoRA config that it was saved with."
        )
    return saved
