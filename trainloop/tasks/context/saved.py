"""A hypernetwork on disk: its weights as safetensors, and a JSON file that names its base model and its sizes."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from trainloop.config.files import read_json_object
from trainloop.config.setting import names_in
from trainloop.config.stored import stored_settings
from trainloop.errors import UsageError, reading
from trainloop.models.integrity import RESTORE, verify_export
from trainloop.models.lora.saved import model_folder
from trainloop.tasks.context.hypernetwork import Sizes

CONFIG, WEIGHTS = "hypernetwork.json", "hypernetwork.safetensors"
FORMAT_VERSION = 1
_SETTINGS = frozenset([*names_in(Sizes), "encoder_layers", "encoder_model", "lora_config"])
_MODELS = ("encoder", "base model")


def save_hypernetwork(folder: Path, weights: dict[str, Tensor], description: dict[str, Any]) -> None:
    save_file(weights, folder / WEIGHTS)
    content = json.dumps({"format_version": FORMAT_VERSION} | description, indent=2)
    (folder / CONFIG).write_text(content + "\n", encoding="utf-8")


class SavedHypernetwork:
    def __init__(self, name: str) -> None:
        self.folder = model_folder(name)
        if not (self.folder / CONFIG).is_file():
            raise UsageError(f"{name} holds no hypernetwork. Give the folder of a --task context-to-lora run.")
        description = read_json_object(self.folder / CONFIG)
        if description.get("format_version") != FORMAT_VERSION:
            raise UsageError(f"{self.folder / CONFIG} has a format that this version does not know. Upgrade trainloop.")
        verify_export(self.folder)
        with reading(self.folder / CONFIG, RESTORE):
            self.settings = stored_settings(description["settings"], self.folder / CONFIG, wanted=_SETTINGS)
            self.fingerprints: dict[str, str] = {name: description["fingerprints"][name] for name in _MODELS}
            self._base_model = str(description["base_model"])

    def base_model(self, given: str | None) -> str:
        if not given and Path(self._base_model).is_absolute() and not Path(self._base_model).exists():
            raise UsageError(
                f"The hypernetwork's base model is no longer at {self._base_model}. Give it as --model-name."
            )
        return given or self._base_model

    def load_into(self, network: nn.Module) -> None:
        with reading(self.folder / WEIGHTS, RESTORE):
            weights = load_file(self.folder / WEIGHTS)
        try:
            network.load_state_dict(weights)
        except RuntimeError:
            raise UsageError(
                f"The hypernetwork in {self.folder} was trained for a model or an encoder of another shape. "
                f"Its base model is {self._base_model}."
            ) from None
