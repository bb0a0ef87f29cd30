"""The table of built-in tasks, and with it the list of all settings."""

from dataclasses import fields

from trainloop.config.groups import SHARED_GROUPS
from trainloop.config.tasks.shared import TaskSpec
from trainloop.errors import UsageError, suggest

TASKS: dict[str, TaskSpec] = {
    "lm": language.LanguageModellingSpec(),
    "translation": language.TranslationSpec(),
    "grouped-preference": preference.GroupedPreferenceSpec(),
    "dpo": preference.DirectPreferenceSpec(),
    "kto": preference.KtoSpec(),
    "grpo": grpo.GrpoSpec(),
    "distill": language.DistillationSpec(),
    "reward": preference.RewardSpec(),
    "classification": classification.ClassificationSpec(),
    "embedding": embedding.EmbeddingSpec(),
    "link-prediction": embedding.LinkPredictionSpec(),
    "context-to-lora": context.ContextToLoraSpec(),
}
_OWN_TASK = language.OwnTaskSpec()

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
