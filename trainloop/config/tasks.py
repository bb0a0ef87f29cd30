"""The table of built-in tasks, and with it the list of all settings."""

from dataclasses import fields
from pkgutil import resolve_name

from trainloop.config.groups import SHARED_GROUPS
from trainloop.config.task_spec import TaskSpec
from trainloop.errors import UsageError, suggest

_SPEC_PATHS = {
    "lm": "lm.settings:LanguageModellingSpec",
    "translation": "translation.settings:TranslationSpec",
    "grouped-preference": "preference.settings:GroupedPreferenceSpec",
    "dpo": "preference.settings:DirectPreferenceSpec",
    "kto": "preference.settings:KtoSpec",
    "grpo": "grpo.settings:GrpoSpec",
    "distill": "distill.settings:DistillationSpec",
    "reward": "reward.settings:RewardSpec",
    "classification": "classification.settings:ClassificationSpec",
    "embedding": "embedding.settings:EmbeddingSpec",
    "link-prediction": "links.settings:LinkPredictionSpec",
    "context-to-lora": "context.settings:ContextToLoraSpec",
}
TASKS: dict[str, TaskSpec] = {name: resolve_name(f"trainloop.tasks.{path}")() for name, path in _SPEC_PATHS.items()}
_OWN_TASK: TaskSpec = resolve_name("trainloop.tasks.own:OwnTaskSpec")()

TASK_GROUPS = tuple(dict.fromkeys(group for spec in TASKS.values() for group in spec.groups))
GROUPS = (*SHARED_GROUPS.values(), *TASK_GROUPS)
SETTINGS = {declared.name: declared for group in GROUPS for declared in fields(group)}


def spec_of(task: str) -> TaskSpec:
    """`task` is the name of a built-in task, `module:Class` or `path/to/file.py:Class`."""
    if task in TASKS:
        return TASKS[task]
    location, _, _ = task.rpartition(":")
    if not location:
        raise UsageError(
            f"Unknown --task {task}.{suggest(task, TASKS)} Use {', '.join(TASKS)}, or module:Class for your own."
        )
    return _OWN_TASK


def settings_with(trait: str) -> list[str]:
    """The names of all settings that were declared with this argument of `setting`."""
    return [name for name, declared in SETTINGS.items() if declared.metadata[trait]]
