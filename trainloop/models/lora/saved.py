"""Opens a saved LoRA adapter. Every key must fit: peft would only warn, and go on with a no-op."""

from pathlib import Path
from typing import Any

import peft
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file

from trainloop.config.files import read_json_object
from trainloop.errors import UsageError, abridge

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def model_folder(name: str) -> Path:
    """The folder of a model or adapter; a run's output folder stands for its export."""
    folder = Path(name).expanduser()
    if (folder / "model").is_dir() and not (folder / "config.json").exists():
        return folder / "model"
    return folder


class SavedAdapter:
    def __init__(self, name: str) -> None:
        self.folder = model_folder(name)
        if not self.folder.exists():
            try:
                self.folder = Path(
                    snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt", "*.model", WEIGHTS])
                )
            except (OSError, ValueError):
                raise UsageError(f"{name} is neither a folder nor an adapter that the hub serves.") from None
        if not ((self.folder / CONFIG).is_file() and (self.folder / WEIGHTS).is_file()):
            raise UsageError(f"{self.folder} is not a LoRA adapter: it needs {CONFIG} and {WEIGHTS}.")
        self.options = read_json_object(self.folder / CONFIG)
        self.tokenizer_folder = self.folder if (self.folder / "tokenizer_config.json").is_file() else None

    def load_into(self, model: Any) -> None:
        try:
            saved = load_file(self.folder / WEIGHTS)
        except SafetensorError as error:
            raise UsageError(f"Cannot read {self.folder / WEIGHTS}: {error}. The file may be damaged.") from None
        needed = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        allowed = peft.get_peft_model_state_dict(model, save_embedding_layers=True)
        faults = [f"{key} is missing" for key in sorted(needed.keys() - saved.keys())]
        faults += [f"{key} is unexpected" for key in sorted(saved.keys() - allowed.keys())]
        faults += [
            f"{key} has another shape" for key in needed if key in saved and saved[key].shape != needed[key].shape
        ]
        if faults:
            raise UsageError(f"The adapter {self.folder} does not fit this base model: {abridge(faults, 4)}.")
        peft.set_peft_model_state_dict(model, saved)
