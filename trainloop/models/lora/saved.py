"""Opens a saved LoRA adapter. Every key must fit: peft would only warn, and go on with a no-op."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from trainloop.config.files import read_json_object
from trainloop.config.migrations import with_implied_settings
from trainloop.errors import UsageError, abridge, reading
from trainloop.models.integrity import export_holding, read_record, verify_export

logger = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def model_folder(name: str) -> Path:
    """The folder of a model or adapter; a run's output folder stands for its export."""
    folder = Path(name).expanduser()
    if (folder / "model").is_dir() and not (folder / "config.json").exists():
        return folder / "model"
    if (folder / ".trainloop").exists() and not (folder / "config.json").exists():
        checkpoints = sorted(folder.glob("checkpoints/step-*"))
        or_else = f", or give its newest checkpoint, {checkpoints[-1]}" if checkpoints else ""
        raise UsageError(f"The run in {folder} has not exported a model yet. Finish it with --resume{or_else}.")
    return folder


def report_other_base(sentence: str, is_allowed: bool) -> None:
    if not is_allowed:
        raise UsageError(f"{sentence} Give the right one as --model-name, or add --allow-other-base.")
    logger.warning("%s Check --model-name.", sentence)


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
        if (self.folder / "adapter" / CONFIG).is_file():  # a classifier's export is whole, and has it beside itself
            self.folder /= "adapter"
        if not ((self.folder / CONFIG).is_file() and (self.folder / WEIGHTS).is_file()):
            raise UsageError(f"{self.folder} is not a LoRA adapter: it needs {CONFIG} and {WEIGHTS}.")
        verify_export(self.folder)
        self.record = read_record(export_holding(self.folder))
        self.options = read_json_object(self.folder / CONFIG)
        self.tokenizer_folder = self.folder if (self.folder / "tokenizer_config.json").is_file() else None

    def quantisation(self) -> dict[str, Any]:
        """The settings with which its base was held in 4 bits, if it was."""
        trained = with_implied_settings(self.record.get("settings", {}))
        if not trained.get("load_in_4bit"):
            return {}
        return {"load_in_4bit": True, "quantize_experts": bool(trained["quantize_experts"])}

    def has_other_base(self, fingerprints: Mapping[str, str | None]) -> bool:
        """Another model of the same shape takes the adapter without complaint, and answers badly."""
        trained_on = self.record | {"base_fingerprint": self._base_fingerprint}
        return any(value and trained_on.get(name) not in (None, value) for name, value in fingerprints.items())

    def describe_other_base(self, name: str) -> str:
        trained_on = self.options.get("base_model_name_or_path")
        return f"{name} has other weights than the base model that the adapter was trained on, which is {trained_on}."

    @cached_property
    def _base_fingerprint(self) -> str | None:
        """An early export lacks it, but its run's checkpoints may still lie beside it."""
        record = self.record
        if "base_fingerprint" in record or not record or record["settings"].get("load_in_4bit"):
            return record.get("base_fingerprint")
        for manifest in self.folder.parent.glob("checkpoints/step-*/manifest.json"):
            with suppress(UsageError, KeyError, TypeError, AttributeError):
                identity = read_json_object(manifest)["identity"]
                return identity.get("base_model") or identity["the base model"]
        return None

    def load_into(self, model: Any) -> None:
        with reading(self.folder / WEIGHTS, "The file is damaged or cut short. Copy or download it again."):
            saved = load_file(self.folder / WEIGHTS)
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
