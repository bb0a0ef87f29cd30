"""Opens what a run exported, or any model or adapter, for the commands that use one."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import transformers
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

from trainloop.checkpoint.atomic import let_others_read
from trainloop.checkpoint.exports import write_record
from trainloop.compat import import_bitsandbytes_offline
from trainloop.config.migrations import with_implied_head
from trainloop.config.stored import stored_settings
from trainloop.errors import UsageError, reading
from trainloop.exports.card import CARD, model_card
from trainloop.exports.history import History, Provenance, history_of, local_folder, start_paths_of
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.integrity import EXPORT_RECORD, RESTORE, read_record, verify_export
from trainloop.models.loading import Source, load_generation_config, quiet_transformers, weights_fingerprint
from trainloop.models.lora.adapter import without_dropout_on_experts
from trainloop.models.lora.saved import CONFIG, SavedAdapter, model_folder, report_other_base
from trainloop.models.quantisation import fused_experts

CLASSIFIER_TASKS = ("classification", "reward")
_NO_LANGUAGE_MODELS = {
    "modules.json": "a text encoder. Load it with sentence_transformers.SentenceTransformer.",
    "hypernetwork.json": "a hypernetwork. Make an adapter from it first, with `trainloop adapt`.",
}


def _from_the_hub(name: str) -> Path | None:
    """An export that was uploaded. Its record says how to prompt it, so all of its files are fetched."""
    if Path(name).expanduser().exists():
        return None
    with suppress(OSError, ValueError, EntryNotFoundError):  # it is some other model, or loading explains the failure
        record = read_record(Path(hf_hub_download(name, EXPORT_RECORD)).parent)
        return Path(snapshot_download(name, allow_patterns=record.get("files", [])))
    return None


class Export:
    def __init__(self, name: str, base_model: str | None, trust_remote_code: bool, any_base: bool = True) -> None:
        """Without `any_base`, other weights than those that it was trained on are refused."""
        self.any_base = any_base
        self.folder = _from_the_hub(name) or model_folder(name)
        verify_export(self.folder)
        self.record = read_record(self.folder)
        self.adapter = SavedAdapter(str(self.folder)) if (self.folder / CONFIG).is_file() else None
        self.base_name = str(self.folder) if self.folder.exists() else name
        self.settings = with_implied_head(stored_settings(self.record.get("settings", {}), self.folder / EXPORT_RECORD))
        self.trust_remote_code = trust_remote_code
        if self.adapter:
            self.base_name = base_model or str(self.adapter.options.get("base_model_name_or_path") or "")
            if not self.base_name or (Path(self.base_name).is_absolute() and not Path(self.base_name).exists()):
                raise UsageError(
                    f"The adapter's base model is no longer at {self.base_name!r}. Give it as --model-name."
                )
        self.given_base = base_model
        self.name = name
        self.checkpoint: Path | None = None
        self.own_revision: str | None = None  # of a model on the hub
        self._scratch: TemporaryDirectory[str] | None = None

    def stand_for(self, checkpoint: Path, base_model: str, scratch: TemporaryDirectory[str]) -> None:
        """It was exported from this checkpoint, into a folder that lasts as long as it does."""
        self.name, self.checkpoint, self._scratch = str(checkpoint), checkpoint, scratch
        self._checkpoints_base = base_model

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()

    @property
    def run_folder(self) -> Path | None:
        """That of the run that wrote it, if it still lies there."""
        folder = local_folder(self.checkpoint or self.folder)
        return folder if self.record and (folder / "metrics.jsonl").is_file() else None

    @cached_property
    def start_paths(self) -> dict[str, Any]:
        """The settings that name the models which its run began with, if they are at hand."""
        return start_paths_of(local_folder(self.checkpoint or self.folder)) if self.record else {}

    @cached_property
    def history(self) -> History:
        return history_of(str(self.checkpoint or self.folder))

    def started_from(self) -> str:
        """The name of the model that was tuned."""
        if self.adapter:
            return self.base_name
        if self.given_base or self.checkpoint:
            return self.given_base or self._checkpoints_base
        if self.record.get("base_model_is_local") is False:
            return self.record["base_model"]
        name = self.start_paths.get("model_name")
        if not self.folder.exists():
            raise UsageError(f"There is no folder {self.name}. If it is on the Hub, give its base as --model-name.")
        if not (name and Path(name).exists()):
            raise UsageError(f"The model that {self.name} started from is not known. Give it as --model-name.")
        return name

    @cached_property
    def source(self) -> Source:
        source = Source(self.base_name, self.trust_remote_code, revision=self.settings_to_load()["revision"])
        if self.settings.get("with_images"):
            source.auto_class = transformers.AutoModelForImageTextToText
        elif self.is_classifier:
            source.auto_class = transformers.AutoModelForSequenceClassification
        elif (self.folder / "modules.json").is_file():
            source.auto_class = transformers.AutoModel
        return source

    @property
    def revision(self) -> str | None:
        """The version of the base model that it was trained on, unless the user has named another base."""
        stored = self.adapter.options.get("revision") if self.adapter else None
        revision = stored or self.record.get("base_revision")
        names_other_base = self.given_base and self.given_base != self.record.get("base_model")
        return None if names_other_base or not revision else str(revision)

    def settings_to_load(self) -> dict[str, Any]:
        if self.adapter is None:
            return {"model_name": self.base_name, "revision": self.own_revision, "init_adapter": None}
        adapter = {"init_adapter": str(self.folder), "allow_other_base": self.any_base}
        return {"model_name": self.base_name, "revision": self.revision} | adapter

    @property
    def is_classifier(self) -> bool:
        return self.settings.get("task") in CLASSIFIER_TASKS

    def require_language_model(self, command: str) -> None:
        if self.is_classifier:
            raise UsageError(
                f"`trainloop {command}` needs a language model, and {self.name} holds a classifier, which is whole "
                "already. Use `trainloop predict`, or load it with transformers."
            )
        for file, advice in _NO_LANGUAGE_MODELS.items():
            if (self.folder / file).exists():
                raise UsageError(f"`trainloop {command}` needs a language model, and {self.name} holds {advice}")

    def describe_derived(self, draft: Path, changes: dict[str, Any]) -> None:
        """Finish a folder that was made from this export, with a card and a record if this one has them."""
        if not self.record:
            let_others_read(draft)
            return
        record = self.record | self.history.to_json() | changes
        with reading(self.folder / EXPORT_RECORD, RESTORE):
            card = model_card(record, draft)
        (draft / CARD).write_text(card, encoding="utf-8")
        write_record(draft, record)

    def provenance(self) -> Provenance:
        return Provenance(self.record, self.history, self.start_paths)

    def copy_history(self, draft: Path) -> None:
        """Into a model that was made from this export. Call it after `describe_derived`."""
        if self.record:
            self.provenance().write_local_files(draft)

    def tokenizer(self) -> Any:
        return self.source.tokenizer(self.adapter.tokenizer_folder if self.adapter else None)

    def load_base(self, setup: DeviceSetup) -> Any:
        return self.source.weights(setup.compute_dtype, device_map={"": setup.device})

    def add_adapter(self, model: Any, tokenizer: Any, setup: DeviceSetup) -> Any:
        """In place, if there is one. Returns the peft model, or else the same one."""
        adapter = self.adapter
        if adapter is None:
            return model
        fingerprints = {
            "base_fingerprint": weights_fingerprint(model, setup),
            "embedding_fingerprint": weights_fingerprint(model.get_input_embeddings(), setup),
        }
        if adapter.has_other_base(fingerprints):
            report_other_base(adapter.describe_other_base(self.base_name), self.any_base)
        import_bitsandbytes_offline()
        with quiet_transformers(), reading(adapter.folder, RESTORE):
            if len(tokenizer) > max(len(self.source.tokenizer()), len(model.get_input_embeddings().weight)):
                model.resize_token_embeddings(len(tokenizer))
            load_generation_config(model, adapter.folder, RESTORE)
            options = peft.LoraConfig.from_pretrained(str(adapter.folder))
            options.base_model_name_or_path = options.revision = None
            if fused_experts(model):  # peft refuses dropout on them, which an adapter from transformers 4 may have
                options.lora_dropout = without_dropout_on_experts(adapter.options, model).get("lora_dropout", 0.0)
            try:
                adapted = peft.get_peft_model(model, options)
            except ValueError as error:
                raise UsageError(f"The adapter {adapter.folder} does not fit {self.base_name}: {error}") from None
        adapter.load_into(adapted)
        return adapted.eval()
