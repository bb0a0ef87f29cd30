"""Every migration of stored runs: what earlier versions called things, and what they did unasked."""

import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from trainloop.config.files import (
    HELD_OUT,
    PARENTS_CONFIG,
    SOMETIMES_WRITTEN,
    find_lora_config,
    is_default_lora,
    read_json_object,
    read_settings_file,
)
from trainloop.config.groups import DataSettings, ModelSettings
from trainloop.config.tasks import SETTINGS
from trainloop.config.tasks.grpo import is_reward_model
from trainloop.errors import UsageError

logger = logging.getLogger(__name__)

# Their config.yaml holds these for every task, also for one that does not take the setting.
EARLIER_DEFAULTS = {"max_prompt_length": 512, "similarity": "dot", "long_rows": "cut"}
# A resumed run keeps its checkpoint's value of these, unless the user gives another.
KEPT_ON_RESUME = (
    *("max_prompt_length", "split_by", "keep_seen_test_rows", "test_sample", "warmup_steps"),
    *("pooling", "similarity", "disable_dropout", "ctx_len", "train_unlearned_tokens", "label_names"),
    *("reference_has_adapter", "quantize_experts", "ignore_labels", "lr"),
    *("global_batch_size", "num_epochs", "adam_betas"),
    *("long_rows", "open_shards", "row_wise_functions", "output_per_class"),
)
# As `split_by`: chats that opened alike were held out together, unless `was_a_common_opening`.
EARLIER_SPLIT = "opening"
# What a checkpoint was trained with, if it does not say. A resume compares only the entries that its task has.
_IMPLIED_IDENTITY = {"loss": "cross-entropy", "truncation_of_vectors": None}
_DROPPED = ("split_prompts", "cut_judged_prompts")
_LEFT_AS_GIVEN = ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "max_test_rows", "patience")
# Checkpoint format 1. Its tensors are whole, and need no migration.
_ENTRIES = {
    "training data": "training_data",
    "test data": "test_data",
    "the task": "task",
    "the base model": "base_model",
    "the list of added tokens": "added_tokens",
    "the encoder": "encoder",
    "the reference model": "reference_model",
    "the corpus": "corpus",
    "Adam's betas and eps": "adam_constants",
    "DeepSpeed's own schedule": "deepspeed_schedule",
}
_TASKS_BY_CLASS = {
    "LanguageModelling": "lm",
    "Translation": "translation",
    "GroupedPreference": "grouped-preference",
    "DirectPreference": "dpo",
    "LinkPrediction": "link-prediction",
    "ContextToLora": "context-to-lora",
}


def is_earlier(saved: Mapping[str, Any]) -> bool:
    return bool(saved) and "keep_seen_test_rows" not in saved


def ignored_then(saved: Mapping[str, Any]) -> set[str]:
    """Settings that the run's config.yaml holds, although its version did not follow them."""
    ignored = {"disable_dropout"} if "pooling" in saved and "disable_dropout" not in saved else set()
    if with_implied_settings(saved).get("split_by") == EARLIER_SPLIT:
        ignored.add("split_by")
    return ignored


def without_dropped_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A stored config.yaml holds every setting of its version."""
    for name in _DROPPED:
        if settings.get(name):
            logger.warning("There is no %s any more. Prompts now stay whole, and with their answers.", name)
    return {name: value for name, value in settings.items() if name not in _DROPPED}


def dropped_behaviour(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What a resume cannot keep up. That `split_prompts` is gone shows in the fingerprint of the tokens."""
    if saved.get("cut_judged_prompts") and any(map(is_reward_model, now["reward"] or [])):
        return ["the reward model read only the end of a long prompt, and now reads it whole"]
    return []


def was_a_common_opening(chats: Any, rows: int) -> Any:
    """`chats` holds, for each opening, how many of a set's `rows` have it."""
    return chats > max(10, 0.1 * rows)


def with_implied_settings(saved: Mapping[str, Any], given: DataSettings | None = None) -> dict[str, Any]:
    """Stored settings, with those that name what their version did. `given` are those of the run that goes on."""
    if not saved:
        return {}
    # Checkpoints did not store `long_rows`, so a run that had the flag is known only by getting it again.
    long_rows = given.long_rows if given and given.long_rows != "auto" else EARLIER_DEFAULTS["long_rows"]
    saved = {"long_rows": long_rows} | dict(saved)
    if saved.get("streaming") and "open_shards" not in saved:
        saved |= {"open_shards": 1, "row_wise_functions": True}
        if given and len(given.train_path) > 1 and not saved.get("train_weights"):
            saved["train_weights"] = [1.0] * len(given.train_path)
    has_a_split = saved.get("test_size") or saved.get("validation_size")
    if has_a_split and saved.get("split_by") == "input" and "group_by" not in saved:
        saved["split_by"] = EARLIER_SPLIT
    if not is_earlier(saved):
        return saved
    implied: dict[str, Any] = {"split_by": "row", "keep_seen_test_rows": True, "test_sample": "first"}
    implied |= {"train_unlearned_tokens": False, "cut_judged_prompts": True}
    implied["ignore_labels"] = True
    if saved.get("load_in_4bit"):
        implied["quantize_experts"] = False
    if "pooling" in saved:  # link prediction
        implied |= {"disable_dropout": False, "ctx_len": 32}
    return implied | saved


def upgraded_inputs(hashes: Any) -> Any:
    """The array of a run's training inputs. Before runs listed their stages, they inverted those of common openings."""
    return np.concatenate([hashes, ~hashes])


def guessed_direction(metric: str, scores_answers: bool) -> bool:
    """Whether earlier versions took higher for better, where nothing declared it."""
    return scores_answers or ("loss" not in metric and metric not in ("perplexity", "kl", "best_nll"))


def implied_scoring(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What is known of how a checkpoint's scores were measured, if its state does not say."""
    settings, evaluations = manifest["settings"], manifest["state"]["evaluations"]
    scoring = settings | {"test_data": manifest["data"].get("test_data")}
    if evaluations:
        scoring["rows_left_out"] = evaluations[-1].get("training_rows_left_out", 0)
    metric = (settings.get("best_metric") or "").rpartition("/")[2]
    if metric.startswith("tool_call") or manifest["identity"].get("task") == "embedding":
        scoring["metrics_version"] = 1
    return scoring


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """With today's entries and names."""
    implied = {"reference_has_adapter": manifest.get("task", {}).get("reference_has_adapter", False)}
    has_a_reference = "kl_beta" in manifest["settings"]
    manifest = {"optimizer": {"name": "adamw", "state": ["exp_avg", "exp_avg_sq"]}} | manifest
    manifest["settings"] = with_implied_head(manifest["settings"])
    manifest["identity"] = _IMPLIED_IDENTITY | manifest["identity"]
    if has_a_reference:
        manifest["settings"] = implied | manifest["settings"]
    for place in manifest["state"].get("position", {}).get("places", []):
        if "shard" in place:  # a stream had one shard open, which is a group of one
            place |= {"group": place.pop("shard"), "rows_before": [place["rows_before"]]}
    return _from_format_1(manifest) if manifest["format_version"] == 1 else manifest


def with_implied_head(settings: dict[str, Any]) -> dict[str, Any]:
    """Classes once got an output each, also on a model that had a head with one."""
    has_classes = "multi_label" in settings and not settings.get("regression")
    return {"output_per_class": True} | settings if has_classes else settings


def _from_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    data = {_ENTRIES.get(name, name): value for name, value in manifest["data"].items()}
    identity = {_ENTRIES.get(name, name): value for name, value in manifest["identity"].items()}
    if isinstance(task := identity.get("task"), str) and task in _TASKS_BY_CLASS:
        identity |= {"task": _TASKS_BY_CLASS[task], "task_class": task}  # a user's task may have had that name
    return manifest | {"data": data, "identity": identity}


def files_of_earlier_run(marker: Mapping[str, Any], tensorboard_files: Collection[str]) -> dict[str, str | None]:
    """Its optional ones, with any checksum. The marker had a list of them, except in the first release."""
    listed = marker["files"] if isinstance(marker.get("files"), list) else set(SOMETIMES_WRITTEN) - {HELD_OUT}
    files: dict[str, str | None] = {name: None for name in SOMETIMES_WRITTEN if name in listed}
    if HELD_OUT in files:
        files[HELD_OUT] = marker.get("held_out") or "unknown"
    if "tensorboard" in files:
        files |= dict.fromkeys(tensorboard_files)
    return files


def files_of_earlier_sweep(folder: Path, plan: Mapping[str, Any]) -> dict[str, str | None]:
    """It kept no record of them, so they are known by their names. The link to the best trial has its target."""
    if not plan:
        return {}
    names = [file.name for file in folder.glob("scores/*")]
    scores = [f"scores/{name}" for name in names if re.fullmatch(r"\d+-\S+=\S*-(25|50|100)%\.json", name)]
    files: dict[str, str | None] = dict.fromkeys(["sweep.json", "report.html", *scores])
    if plan.get("start_from"):
        files[PARENTS_CONFIG] = None
    if (folder / "best").is_symlink():
        files["best"] = str((folder / "best").readlink())
    return files


def upgraded_sweep_plan(plan: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Before there was --prune, every sweep pruned. Before defaults were derived, only its trials stored some."""
    plan = with_implied_head(plan)
    if "vary" in plan:
        plan = {"prune": True} | plan
    if "derives_defaults" in plan:
        return plan
    if begun := first_trial(folder):
        plan["global_batch_size"] = plan["global_batch_size"] or begun["global_batch_size"]
        if "vary" in plan and not {"lr", "lora"} & dict(plan["vary"]).keys():
            plan["lr"] = begun["lr"]
        with suppress(UsageError):  # a file that is gone was not the default
            if begun["lora"] and not begun["init_adapter"] and is_default_lora(plan["lora_config"]):
                plan["lora_config"] = begun["lora_config"]
    if "vary" not in plan and plan["task"] == "classification" and not plan["lora"]:
        del plan["lr"]  # --lr auto stored it before scaling it to the width, as today's default still is
    return plan


def first_trial(folder: Path) -> dict[str, Any]:
    """Its settings, or none if it has not begun."""
    file = next(folder.glob("trials/1-*/config.yaml"), None)
    return read_settings_file(file) if file else {}


def unrecorded_in_sweep(folder: Path, saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """An earlier sweep stored little more than the settings that shape a run. The others count as unchanged.

    Only its first trial's config.yaml knows better, and only of those to which no run gives a value of its own.
    """
    if "max_test_rows" in saved:
        return {}
    unrecorded = {name: now[name] for name in now if not (name in SETTINGS and SETTINGS[name].metadata["shapes_run"])}
    if "vary" in saved and (begun := first_trial(folder)):
        unrecorded |= {name: begun.get(name) for name in _LEFT_AS_GIVEN if name not in dict(saved["vary"])}
    return unrecorded


def kept_lora_config(model: ModelSettings, saved_settings: Mapping[str, Any]) -> dict[str, Any]:
    """A run keeps the default that it began with. Earlier ones had another rank, and gave every config a dropout."""
    saved, given = saved_settings.get("lora_config"), model.lora_config
    if not isinstance(saved, dict) or model.init_adapter or isinstance(given, dict):
        return {}
    if is_default_lora(given):
        return {"lora_config": saved}
    options = read_json_object(find_lora_config(given))
    if "lora_dropout" in saved and "lora_dropout" not in options:
        return {"lora_config": options | {"lora_dropout": saved["lora_dropout"]}}
    return {}
