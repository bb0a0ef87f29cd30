"""Lets a checkpoint stand wherever a model does, by exporting it into a temporary folder as its run would."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from trainloop.checkpoint.atomic import explaining_write_errors
from trainloop.checkpoint.exports import write_record
from trainloop.checkpoint.format import MANIFEST, Damaged, Manifest, TrainState, verify_checkpoint
from trainloop.checkpoint.tensors import TensorReader, open_for, trained_parameters
from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict
from trainloop.config.migrations import EARLIER_DEFAULTS
from trainloop.config.setting import names_in
from trainloop.config.stored import run_settings, stored_settings
from trainloop.config.tasks import TASKS, spec_of
from trainloop.data.dataset import Data
from trainloop.data.splits import load_data
from trainloop.errors import UsageError, reading
from trainloop.exports.card import export_record, model_card
from trainloop.exports.exported import Export
from trainloop.exports.history import history_of
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.integrity import is_checkpoint
from trainloop.models.lora.saved import report_other_base
from trainloop.models.model import Model
from trainloop.tasks.base import Task
from trainloop.tasks.causal import CausalTask, encoder_of
from trainloop.tasks.classes import build_unloaded

logger = logging.getLogger(__name__)

# They do not shape the weights, and may ask for a device, a file or rows that are not here.
_LEFT_OUT = (
    "load_in_4bit",
    "best_metric",
    "metrics",
    "test_size",
    "train_weights",
    "train_ratios",
    "tf32",
    "streaming",
    "optimizer",
    "validation_size",
    "start_from",
)


def describe_origin(task: Task, data: Data) -> dict[str, Any] | None:
    """What a manifest needs so that the checkpoint opens far from its run's folder and data."""
    if not isinstance(task, CausalTask):
        return None
    model, config = task.language_model, task.config
    has_other_template = config.data.chat_template or config.model.init_adapter
    facts = task.facts() if config.model.task in TASKS else model.facts()  # a user's may need a finished run
    unlearned = model.vocabulary.unlearned_ids
    listed = [token for token in model.vocabulary.trained_ids if token not in unlearned]
    return {
        "model_name": model.source.name,
        "tokens": model.tokenizer.convert_ids_to_tokens(listed),
        "unlearned_tokens": unlearned,
        "chat_template": model.tokenizer.chat_template if has_other_template else None,
        "record": export_record(config, data, step=None, results={}) | facts,
    }


def open_model(
    name: str, base_model: str | None, trust_remote_code: bool, task: str | None = None, any_base: bool = True
) -> Export:
    """A run's folder, an export, an adapter, any model, or a checkpoint. `task` is the user's own, if they name it."""
    folder = Path(name).expanduser()
    if not is_checkpoint(folder):
        return Export(name, base_model, trust_remote_code, any_base)
    scratch = TemporaryDirectory(prefix="trainloop-checkpoint-")
    try:
        manifest = verify_checkpoint(folder)
    except Damaged as fault:
        raise UsageError(
            f"The checkpoint {folder} is damaged, or its run has just removed it: {fault}. Choose another."
        ) from None
    given = {"model_name": base_model, "trust_remote_code": trust_remote_code, "task": task, "any_base": any_base}
    with _only_warnings(), reading(folder, "Its manifest may have been edited. Copy the checkpoint again."):
        loaded = _loaded_task(folder, manifest, given, Path(scratch.name))
        _write_export(loaded, folder, manifest, Path(scratch.name, "model"))
    export = Export(str(Path(scratch.name, "model")), base_model, trust_remote_code, any_base)
    export.stand_for(folder, loaded.config.model.model_name, scratch)
    return export


@contextmanager
def _only_warnings() -> Iterator[None]:
    """The model is about to be loaded again, and would be described twice."""
    root = logging.getLogger("trainloop")
    level = root.level
    root.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        root.setLevel(level)


def _loaded_task(folder: Path, manifest: Manifest, given: dict[str, Any], scratch: Path) -> Task:
    is_language_model = all(key.startswith("model.") for key in TensorReader(folder).shapes)
    config = _config(folder, manifest, given, scratch, is_language_model)
    task = build_unloaded(config)
    setup = DeviceSetup(precision="no" if config.hardware.mx == "no" else "bf16")
    if not (is_language_model and isinstance(task, CausalTask)):
        if not run_settings(folder.parent.parent):
            raise UsageError(f"A checkpoint of this task opens only inside its run's folder. Move {folder} back.")
        data = _training_data(task)
        torch.manual_seed(config.optim.seed)  # as its run did, for the weights that the base model lacks
        task.load(DeviceSetup(), data)
        _check_base(task, folder, manifest, given["any_base"])
        return task

    model, fingerprint = task.language_model, manifest["identity"].get("base_model")
    model.is_chat = manifest["origin"]["record"]["chat"] if manifest.get("origin") else _was_chat(task)
    model.uses_tools = bool(manifest.get("origin") and manifest["origin"]["record"].get("uses_tools"))
    model.also_train_tokens((manifest.get("origin") or {}).get("unlearned_tokens", []))
    if model.lora and not model.lora.saves_embeddings:
        model.load_shapes(None if manifest["settings"].get("load_in_4bit") else fingerprint)
        return task
    model.load(setup, data=None)
    _check_base(model, folder, manifest, given["any_base"])
    return task


def _check_base(loaded: Task | Model, folder: Path, manifest: Manifest, any_base: bool) -> None:
    is_same = loaded.identity().get("base_model") == manifest["identity"].get("base_model")
    if not (is_same or manifest["settings"].get("load_in_4bit")):
        name = loaded.config.model.model_name
        report_other_base(f"{name} has other weights than the model that {folder} started from.", any_base)


def _config(folder: Path, manifest: Manifest, given: dict[str, Any], scratch: Path, is_language_model: bool) -> Config:
    """The manifest beats the run's config.yaml, which a checkpoint of format 1 needs besides."""
    origin = manifest.get("origin")
    settings = {} if origin and is_language_model else run_settings(folder.parent.parent)
    settings |= stored_settings(manifest["settings"], folder / MANIFEST)
    if commit := manifest["settings"].get("commits", {}).get(settings.get("model_name")):
        settings["revision"] = commit
    if origin:
        settings |= stored_settings(origin["record"]["settings"], folder / MANIFEST)
        settings |= {"model_name": origin["model_name"], "revision": origin["record"]["base_revision"]}
        if origin["tokens"]:
            (scratch / "tokens.json").write_text(json.dumps({"tokens": origin["tokens"]}))
            settings["special_token_path"] = scratch / "tokens.json"
        if isinstance(origin["chat_template"], str):
            (scratch / "template.jinja").write_text(origin["chat_template"], encoding="utf-8")
            settings["chat_template"] = scratch / "template.jinja"

    settings.setdefault("long_rows", EARLIER_DEFAULTS["long_rows"])
    task = settings.get("task") or manifest["identity"].get("task", "lm")
    if task not in TASKS and not (given["task"] or is_language_model):  # a checkpoint chooses no code
        raise UsageError(f"This checkpoint was trained with a task of its own, {task}. Name it with --task.")
    if task in TASKS:
        settings["task"] = task
    else:
        settings["task"] = "lm" if is_language_model else given["task"]
    if given["model_name"] and given["model_name"] != settings.get("model_name"):
        settings |= {"model_name": given["model_name"], "revision": None}
    base = settings.get("model_name") or ""
    if not base or (Path(base).is_absolute() and not Path(base).exists()):
        raise UsageError(f"The base model of {folder} is not known, or no longer there. Give it as --model-name.")

    left_out = [*_LEFT_OUT, *names_in(*spec_of(settings["task"]).training_only)]
    settings = {name: value for name, value in settings.items() if name not in left_out}
    settings |= {"trust_remote_code": given["trust_remote_code"], "no_fast_path": True, "resume": True}
    settings["allow_other_base"] = True  # `_check_base` says so
    return config_from_dict(settings, required=())


def _training_data(task: Task) -> Data:
    if not task.config.data.train_path:
        raise UsageError("The run's config.yaml names no rows. Restore it.")
    return load_data(task.config, encoder_of(task), split_seed=0)


def _was_chat(task: CausalTask) -> bool:
    """A checkpoint of format 1 does not say, but its rows do."""
    try:
        return task.uses_chat(_training_data(task))
    except UsageError:
        is_chat = task.config.data.chat or bool(task.tokenizer.chat_template)
        logger.warning("The run's rows are not at hand, so they are taken to be %s.", "chats" if is_chat else "text")
        return is_chat


def _write_export(task: Task, folder: Path, manifest: Manifest, target: Path) -> None:
    saved = open_for(task, folder)
    keys = {parameter: key for key, parameter in trained_parameters(task).items()}
    weights = {}
    for parameter in task.exported_parameters():
        whole = saved.whole("weight", keys[parameter]) if parameter in keys else parameter.detach()
        weights[parameter] = whole.to(torch.float32).contiguous()

    state = TrainState.from_json(manifest["state"])
    if manifest.get("origin"):
        record = manifest["origin"]["record"]
    else:
        record = export_record(task.config, None, None, {}) | task.facts()
        record["settings"] |= manifest["settings"] | {"task": manifest["identity"].get("task", "lm")}
    results = {name: value for name, value in state.evaluation_at(state.step).items() if name != "step"}
    record = record | history_of(str(folder)).to_json() | {"step": state.step, "results": results}
    with explaining_write_errors(target, then="run again, perhaps with TMPDIR set to a larger disk"):
        target.mkdir()
        task.export(weights, target)
        (target / "README.md").write_text(model_card(record, target), encoding="utf-8")
        write_record(target, record)
