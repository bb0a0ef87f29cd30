"""The class behind --task."""

from typing import Any

from trainloop.config.config import Config
from trainloop.config.objects import find_by_path
from trainloop.config.schema import declared_defaults
from trainloop.errors import UsageError
from trainloop.tasks.base import Task

# In this package. A task is imported only when it is asked for.
_BUILT_IN = {
    "lm": "lm:LanguageModelling",
    "translation": "translation:Translation",
    "grouped-preference": "preference.grouped:GroupedPreference",
    "dpo": "preference.dpo:DirectPreference",
    "kto": "preference.kto:Kto",
    "grpo": "grpo.task:Grpo",
    "distill": "distill.task:Distillation",
    "reward": "reward:RewardModelling",
    "classification": "classification.task:Classification",
    "embedding": "embedding:Embedding",
    "link-prediction": "links.task:LinkPrediction",
    "context-to-lora": "context.task:ContextToLora",
}
# A switch that one task has, with the class that it trains instead.
_VARIANTS = {
    "private": "trainloop.tasks.links.private:PrivateLinkPrediction",
    "baseline": "trainloop.tasks.context.task:ContextInPrompt",
}


def find_task(name: str) -> type[Task]:
    """`name` is that of a built-in task, `module:Class` or `path/to/file.py:Class`."""
    path = f"trainloop.tasks.{_BUILT_IN[name]}" if name in _BUILT_IN else name
    found = find_by_path(path, "--task", "task")
    if not (isinstance(found, type) and issubclass(found, Task)):
        location, _, class_name = path.rpartition(":")
        advice = "Define it outside any function or class." if "." in class_name else "Check --task."
        raise UsageError(f"{location} has no subclass of trainloop.Task called {class_name}. {advice}")
    return found


def build_unloaded(config: Config, **further: Any) -> Task:
    """`further` are settings that overrule the config's."""
    switches = config.changed(_VARIANTS)
    task_class = find_task(_VARIANTS[switches[0]] if switches else config.model.task)
    return task_class(config.replace(**declared_defaults(config, task_class.own_settings) | further))
