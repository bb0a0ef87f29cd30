"""The names that checkpoint format 1 had for things. Its tensors are whole, and need no migration."""

from typing import Any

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


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    data = {_ENTRIES.get(name, name): value for name, value in manifest["data"].items()}
    identity = {_ENTRIES.get(name, name): value for name, value in manifest["identity"].items()}
    if isinstance(task := identity.get("task"), str) and task in _TASKS_BY_CLASS:
        identity |= {"task": _TASKS_BY_CLASS[task], "task_class": task}  # a user's task may have had that name
    return manifest | {"data": data, "identity": identity}
