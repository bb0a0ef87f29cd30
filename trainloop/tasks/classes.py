"""Finds the class that --task names."""

from trainloop.config.config import Config
from trainloop.config.own_settings import with_declared_defaults
from trainloop.config.user_code import find_by_path
from trainloop.errors import UsageError
from trainloop.tasks.base import Task

_ON_THE_MODEL = "Define it on a subclass of trainloop.TrainedModel, and return that from trained_model"
_IN_A_GRADER = "Return a trainloop.Grader from grader(tests) instead"
# Nothing calls these, and an override must not be ignored in silence.
_REMOVED = {
    "accumulate_gradients": "Move its work into prepare_step, after_backward or after_micro_batches",
    "assess_test_sets": "Rename it to corpus_metrics(tests, inference), with inference.map_over_ranks for spread",
    "is_private": "Have records_measurements() return False instead",
    "shape": "Delete it, or rename it if it is a helper of your own",
    "download": "Fetch the files in __init__, which rank 0 runs first",
    "encode_with_input": "Set each example's `given` in encode instead",
    **dict.fromkeys(("memory_model", "parameters_beside"), "Give the submodule a planned_parameters(setup, data)"),
    **dict.fromkeys(("computed_tokens", "flops", "recompute_activations", "can_split_rows"), _ON_THE_MODEL),
    **dict.fromkeys(("prepare_tests", "answer_test_set", "row_metrics", "report_tables"), _IN_A_GRADER),
    "prefers_higher": "Set higher_is_better on the task, or on the metric",
}


def find_task(class_path: str) -> type[Task]:
    """`class_path` is `module:Class` or `path/to/file.py:Class`."""
    location, _, class_name = class_path.rpartition(":")
    found = find_by_path(class_path, "--task", "task")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UsageError(f"{location} has no subclass of trainloop.Task called {class_name}. Check --task.")
    refuse_removed_names(found)
    return found


def refuse_removed_names(task: Task | type[Task]) -> None:
    """An instance may have set one in its constructor."""
    class_name = task.__name__ if isinstance(task, type) else type(task).__name__
    for name, replacement in _REMOVED.items():
        if hasattr(task, name):
            raise UsageError(f"{class_name} defines {name}, which trainloop never uses. {replacement}.")


def build_unloaded(config: Config) -> Task:
    """For a command that trains nothing, and so needs no variant of the task, such as the private one."""
    task_class = find_task(config.spec.class_path or config.model.task)
    return task_class(with_declared_defaults(config, task_class.own_settings))
