"""The settings with which a finished model is opened: those that it has stored, and those that score it."""

from pathlib import Path
from typing import Any

from trainloop.config.files import read_settings_file
from trainloop.config.groups import ENCODING_SETTINGS
from trainloop.config.schema import typed
from trainloop.config.setting import is_code, names_in
from trainloop.config.tasks import settings_with
from trainloop.config.tasks.grpo import JudgeSettings
from trainloop.errors import UsageError

# An export may come from a stranger, so its settings choose no code. Only these are read from one:
# how rows were encoded and the run was shaped, and which model reads a hypernetwork's contexts.
# `task` is among them, so whoever uses it must take only a built-in one.
ALLOWED = frozenset([*ENCODING_SETTINGS, *settings_with("shapes_run"), "encoder_model", *settings_with("names_code")])
_START_PATHS = (*settings_with("names_model"), "revision", "start_from")
_OF_A_RUN = (
    *(*_START_PATHS, "special_token_path", "chat_template", "image_folder"),
    *("test_corpus_path", "adam_betas"),
    *("train_path", "test_path", "max_test_rows", "max_new_tokens", "sheet", "encoding", "skip_bad_rows"),
)

BASE = "base"  # as --baseline, the bare model; in the results, the first baseline

# The flags of `evaluate` and `compare`.
_MODEL = ("model_name", "revision", "trust_remote_code", "load_in_4bit", "quantize_experts", "special_token_path")
_ROWS = ("test_path", "keep_seen_test_rows", "max_test_rows", "test_sample", "chat_template", "image_folder")
_FILES = ("sheet", "encoding", "skip_bad_rows", "cache_dir")
_ANSWERS = ("metrics", "num_samples", "max_new_tokens", "seed", "code_timeout", *names_in(JudgeSettings))
_OF_TASKS = ("with_images", "label_names", "multi_label", "pooling", "similarity", "encoder_model")
_DEVICES = ("num_devices", "mx", "sequence_parallel", "deterministic", "tf32", "collective_timeout")
_MEMORY = ("memory_limit", "no_fast_path", "without", "eval_batch_size_per_device", "token_budget")
SCORING_SETTINGS = frozenset(_MODEL + _ROWS + _FILES + _ANSWERS + _OF_TASKS + _DEVICES + _MEMORY).union(
    ENCODING_SETTINGS, settings_with("encodes"), settings_with("defines_score")
)


def stored_settings(stored: Any, file: Path, wanted: frozenset[str] = ALLOWED) -> dict[str, Any]:
    """Those that are allowed and `wanted`, in their declared types. The rest are left out."""
    if not isinstance(stored, dict):
        raise UsageError(f"{file} is damaged: its settings are no JSON object. Restore the file.")
    try:
        settings = typed({name: value for name, value in stored.items() if name in ALLOWED & wanted})
    except UsageError as error:
        raise UsageError(f"{file} is damaged. Restore the file, or correct it:\n{error}") from None
    if isinstance(settings.get("lora_config"), str):  # it would name a file on this machine
        del settings["lora_config"]
    if settings.get("metrics"):
        settings["metrics"] = [name for name in settings["metrics"] if not is_code(name)] or None
    for name in settings_with("names_code"):  # the rest of a sum of rewards would be another reward
        if any(map(is_code, settings.get(name) or [])):
            del settings[name]
    return settings


def start_paths_in(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that say where a run's models are."""
    return typed({name: settings[name] for name in _START_PATHS if settings.get(name)})


def run_settings(folder: Path) -> dict[str, Any]:
    """From a run's config.yaml: the allowed ones, and where its model and data are. Empty if there is no such file."""
    file = folder / "config.yaml"
    if not (file.is_file() and (folder / "metrics.jsonl").is_file()):
        return {}
    stored = read_settings_file(file)
    return stored_settings(stored, file) | typed({name: stored[name] for name in _OF_A_RUN if name in stored})
