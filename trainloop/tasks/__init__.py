"""Objectives. Each is a Task plugged into the one loop."""

from importlib import import_module

from trainloop.errors import UsageError, suggest
from trainloop.tasks.base import Task

TASKS = {"lm": "trainloop.tasks.lm:LanguageModelling"}


def find_task(name: str) -> type[Task]:
    if name not in TASKS:
        raise UsageError(f"Unknown --task {name}.{suggest(name, TASKS)} Tasks: {', '.join(TASKS)}.")
    module, _, class_name = TASKS[name].partition(":")
    return getattr(import_module(module), class_name)
