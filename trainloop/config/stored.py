"""The one way in for settings that an export has stored. It may come from a stranger, so it chooses no code."""

from pathlib import Path
from typing import Any

from trainloop.config.groups import ENCODING_SETTINGS
from trainloop.config.schema import typed
from trainloop.config.setting import is_code
from trainloop.config.settings_file import read_settings_file
from trainloop.config.tasks import settings_with
from trainloop.errors import UsageError

# How rows were encoded and the run was shaped, and which model reads a hypernetwork's contexts.
# `task` is among them, so whoever uses it must take only a built-in one.
ALLOWED = frozenset([*ENCODING_SETTINGS, *settings_with("shapes_run"), "encoder_model", *settings_with("names_code")])
_START_PATHS = (*settings_with("names_model"), "revision", "start_from")
_OF_A_RUN = (
    *(*_START_PATHS, "special_token_path", "chat_template", "image_folder"),
    "test_corpus_path",
    *("train_path", "test_path", "max_test_rows", "max_new_tokens", "sheet", "encoding", "skip_bad_rows"),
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
