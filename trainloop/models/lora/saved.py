"""Opens a saved LoRA adapter. Every key must fit: peft would only warn, and go on with a no-op."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
from huggingface_hub import snapshot_download
from packaging.version import Version
from peft.tuners.lora.layer import ParamWrapper
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors.torch import load_file
from torch import Tensor

from trainloop.config.files import read_json_object
from trainloop.config.migrations import with_implied_settings
from trainloop.errors import UsageError, abridge, describe, reading
from trainloop.models.integrity import export_holding, read_record, verify_export
from trainloop.models.loading import is_inside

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
            advice = " Give a whole model as --model-name." if (self.folder / "config.json").is_file() else ""
            raise UsageError(f"{self.folder} is not a LoRA adapter: it needs {CONFIG} and {WEIGHTS}.{advice}")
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

    def load_into(self, model: Any, may_lack: Collection[str] = ()) -> None:
        """Modules that it `may_lack` keep the base model's weights. So do tokens, if it has trained none."""
        with reading(self.folder / WEIGHTS, "The file is damaged or cut short. Copy or download it again."):
            saved = load_file(self.folder / WEIGHTS)
        saved = self._under_todays_names(saved | self._transposed_experts(saved, model), model)
        needed = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        allowed = peft.get_peft_model_state_dict(model, save_embedding_layers=True)
        trains_tokens = self.options.get("trainable_token_indices")
        for key, value in needed.items():
            is_new_token = key.endswith("trainable_tokens_delta") and not trains_tokens
            if is_new_token or is_inside(key.removeprefix("base_model.model."), may_lack):
                saved.setdefault(key, value)
        faults = [f"{key} is missing" for key in sorted(needed.keys() - saved.keys())]
        faults += [f"{key} is unexpected" for key in sorted(saved.keys() - allowed.keys())]
        faults += [
            f"{key} has another shape" for key in needed if key in saved and saved[key].shape != needed[key].shape
        ]
        if faults:
            raise UsageError(f"The adapter {self.folder} does not fit this base model: {abridge(faults, 4)}.")
        peft.set_peft_model_state_dict(model, saved)

    def _under_todays_names(self, saved: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
        """transformers 4 had a linear layer for each expert. peft stacks their factors, as 5 does their weights."""
        try:
            renamed = convert_peft_adapter_state_dict_for_transformers(model, model.peft_config["default"], saved)
        except (RuntimeError, ValueError) as error:
            raise UsageError(f"peft cannot stack the experts of the adapter {self.folder}: {describe(error)}") from None
        has_stacked = len(renamed) < len(saved)
        for option in ("use_rslora", "alpha_pattern"):
            if has_stacked and self.options.get(option):
                raise UsageError(
                    f"The adapter {self.folder} has a layer for each expert and sets {option}, whose scales peft does "
                    "not keep when it fuses them. Merge it under transformers 4, and start from that model."
                )
        return renamed

    def _transposed_experts(self, saved: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
        """Today's factors for the fused experts to which an earlier peft added the transpose of today's product."""
        if self.record:  # trainloop never ran such a peft, though its exports could inherit that peft_version
            return {}
        factors = {}
        for name, module in model.named_modules():
            a, b = f"{name}.lora_A.weight", f"{name}.lora_B.weight"
            if a in saved and b in saved and isinstance(module, ParamWrapper) and self._was_transposed(module):
                with reading(self.folder / WEIGHTS, "It has another number of experts than this base model."):
                    # A's rows are (expert, rank), and B's columns are (rank, expert).
                    factors[a] = saved[b].unflatten(1, (-1, module.num_experts)).permute(2, 1, 0).flatten(0, 1)
                    factors[b] = saved[a].unflatten(0, (module.num_experts, -1)).permute(2, 1, 0).flatten(1, 2)
        if factors:
            logger.info("The adapter's peft_version is missing or below 0.19.1, so its experts are transposed to fit.")
        return factors

    def _was_transposed(self, wrapper: Any) -> bool:
        """peft 0.18 took all experts for (inputs, outputs), which few are. 0.19.0 had both kinds the wrong way."""
        if wrapper.num_experts == 1:  # a plain matrix, such as a router's
            return False
        with reading(self.folder / CONFIG, "Correct its peft_version."):
            # peft has stored it since 0.18, and puts a commit behind that of a build from source.
            release = Version((self.options.get("peft_version") or "0.17").partition("@")[0]).release
        has_inputs_first = getattr(wrapper.get_base_layer(), "is_transposed", False)
        return release == (0, 19, 0) or (release < (0, 19, 0) and not has_inputs_first)
