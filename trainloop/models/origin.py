"""The folder or hub model that has a model object's weights. Its adapter, `compare` and `evaluate` all go back there.

`name_or_path` only says where an object was loaded from. It may have been merged, reconfigured or trained since.
"""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor

from trainloop.errors import UsageError, describe, is_out_of_memory
from trainloop.models.loading import Source, quiet_transformers
from trainloop.models.parts import PROCESSOR_FILES
from trainloop.models.saving import save_tokenizer

# They say how inputs are read and vectors pooled, and no object holds them.
_SETTINGS = (*PROCESSOR_FILES, "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
# A run chooses these entries of a config itself. The base class has the dtype, the labels and the form of the outputs.
_SET_BY_A_RUN = {
    *transformers.PreTrainedConfig().to_dict(),
    "use_cache",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
}
_REBUILD = "Give other settings to from_pretrained instead of editing the config afterwards, and replace no layers."


def is_as_named(model: Any, revision: str | None) -> bool:
    """Whether loading its name gives this model, with its config and all the weights that are stored there."""
    if not model.name_or_path:
        return False
    try:
        with quiet_transformers(), torch.random.fork_rng(devices=[]):  # missing weights are drawn
            named, report = type(model).from_pretrained(
                model.name_or_path,
                revision=revision,
                local_files_only=True,
                output_loading_info=True,
                use_kernels=False,
            )
    except Exception as error:  # the name may hold anything by now, or nothing
        if is_out_of_memory(error):
            raise
        return False
    if _architecture(model.config.to_dict()) != _architecture(named.config.to_dict()):
        return False
    own, stored = _tensors_of(model), _tensors_of(named)
    compared = own.keys() - report["missing_keys"]
    return own.keys() == stored.keys() and all(_agree(own[name], stored[name]) for name in compared)


def check_follows_its_config(model: Any) -> None:
    """Or whatever loads its files would get another model. transformers reads most settings only as it builds one."""
    with quiet_transformers(), init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
        rebuilt = type(model)(copy.deepcopy(model.config))
    try:
        rebuilt.load_state_dict(model.state_dict(), assign=True)  # the two share their weights
    except RuntimeError as error:
        raise UsageError(f"model= has other layers than its config describes. {_REBUILD} {describe(error)}") from None
    own_buffers = dict(model.named_buffers())
    for name, buffer in rebuilt.named_buffers():
        buffer.data = buffer.to(own_buffers.get(name, buffer).dtype).to(model.device)
    own, expected = _output_of(model), _output_of(rebuilt)
    rounding = torch.finfo(model.dtype).eps ** 0.5
    if (own - expected).abs().max() > rounding * expected.abs().max():
        raise UsageError(f"model= computes something else than its config describes, and no export would. {_REBUILD}")


@torch.no_grad()
def _output_of(model: Any) -> Tensor:
    inputs = {name: rows[:1].to(model.device) for name, rows in model.dummy_inputs.items()}
    if hasattr(model.config, "use_cache"):
        inputs["use_cache"] = False
    return model.eval()(**inputs)[0].float()


def save_as_base(model: Any, source: Source, folder: Path) -> None:
    """With the settings of the model that it was loaded from."""
    with quiet_transformers():
        model.save_pretrained(folder)
    save_tokenizer(source.tokenizer(), folder)
    for name in _SETTINGS:
        _copy(source, name, folder)
    if listing := source.find_file("modules.json"):
        for module in json.loads(listing.read_bytes()):
            if (folder / module["path"]).resolve().parent == folder.resolve():
                _copy(source, f"{module['path']}/config.json", folder)


def rename(model: Any, name: str) -> None:
    model.name_or_path = model.base_model.name_or_path = model.config.name_or_path = name


def _architecture(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _architecture(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _SET_BY_A_RUN
    }


def _tensors_of(model: Any) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _agree(own: Tensor, stored: Tensor) -> bool:
    """In the fewer bits of the two, and but for how devices round a table that they compute."""
    dtype = min(own.dtype, stored.dtype, key=lambda each: each.itemsize)
    return own.shape == stored.shape and torch.allclose(own.detach().to("cpu", dtype), stored.to(dtype), atol=0)


def _copy(source: Source, name: str, folder: Path) -> None:
    if file := source.find_file(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)
