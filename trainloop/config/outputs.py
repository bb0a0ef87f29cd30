"""The names of what a run writes into its output folder."""

from pathlib import Path

from trainloop.config.tasks import TASKS

MARKER = ".trainloop"
HELD_OUT = "held_out.jsonl"
TRAINING_INPUTS = ".training_inputs"  # hashes of 8 bytes each
PARENTS_CONFIG = "parent.yaml"  # in the folder of a sweep with --start-from
TASK_FILES = tuple(name for spec in TASKS.values() for name in spec.files)
ALWAYS_WRITTEN = ("config.yaml", "metrics.jsonl", "summary.json", "report.html", "model", "checkpoints")
# The marker lists those that are there.
SOMETIMES_WRITTEN = ("ds_config.json", "profile.json", "tensorboard", HELD_OUT, TRAINING_INPUTS, *TASK_FILES)


def is_written_by_a_run(file: Path) -> bool:
    """The user's own files in an output folder are not."""
    named_so = [path for path in (file, *file.parents) if path.name in (*ALWAYS_WRITTEN, *SOMETIMES_WRITTEN)]
    return any((path.parent / MARKER).is_file() for path in named_so)
