"""A config.yaml notes which of its values were defaults, so that another model or other rows do not inherit them."""

import copy
from typing import Any

from trainloop.config.config import Config
from trainloop.config.files import with_absolute_paths
from trainloop.config.tasks import SETTINGS
from trainloop.errors import UsageError

FITTED = "fitted_defaults"
_FITTED_TO = ("task", "model_name", "lora", "lora_alpha", "train_path", "test_path")


def record_of_fitted(config: Config) -> dict[str, Any]:
    settings = config.repeatable_settings()
    values = {name: settings[name] for name in config.settings_with("is_fitted") if name not in config.explicit}
    record = {"values": values, "fitted_to": {name: settings[name] for name in _FITTED_TO}}
    return copy.deepcopy(record)  # or YAML would write aliases, and an edit above would change the record too


def no_longer_fitting(record: Any, settings: dict[str, Any]) -> list[str]:
    """The recorded defaults that nobody has changed, if `settings` name another model or other rows."""
    if record is None:
        return []
    if not (isinstance(record, dict) and all(isinstance(record.get(key), dict) for key in ("values", "fitted_to"))):
        raise UsageError(f"{FITTED} in the config is not as trainloop wrote it. Delete that entry.")
    now = with_absolute_paths({name: settings.get(name, SETTINGS[name].default) for name in _FITTED_TO})
    if now == record["fitted_to"]:
        return []
    return [name for name, value in record["values"].items() if name in settings and settings[name] == value]
