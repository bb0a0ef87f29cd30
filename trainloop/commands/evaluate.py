"""`trainloop evaluate`."""

from collections.abc import Sequence
from contextlib import closing
from os import PathLike, fspath
from typing import Any

from trainloop.commands.from_python import flags_to_score
from trainloop.config.parser import settings_parser
from trainloop.config.stored import SCORING_SETTINGS
from trainloop.data.missing import refuse_missing_files, refuse_missing_model
from trainloop.parallel.environment import find_position
from trainloop.parallel.launcher import launch_ranks


def main(argv: Sequence[str]) -> int:
    description = "Score a model on --test-path, or on its run's test rows, encoded as in training."
    parser = settings_parser("trainloop evaluate", description, only=SCORING_SETTINGS)
    parser.add_argument("model", metavar="MODEL", help="A run's output folder, a checkpoint, an adapter, or any model.")
    given = parser.parse(argv)
    refuse_missing_model(given["model"])
    refuse_missing_files(given)
    position = find_position()
    if (given.get("num_devices") or 1) > 1 and position is None:
        return launch_ranks(given["num_devices"], ["evaluate", *argv], module="trainloop").status
    metrics = evaluate(**given)
    from trainloop.monitor.events import to_json

    if position is None or position.rank == 0:
        print(to_json(metrics, indent=2))
    return 0


def evaluate(model: str | PathLike[str], **settings: Any) -> dict[str, Any]:
    """The metrics of a result of `train`, or of any model, on its own test rows, `test_data` or `test_path`.

    It takes the flags of `trainloop evaluate` as keywords.
    """
    given = flags_to_score("evaluate", [model], None, settings, SCORING_SETTINGS)
    from trainloop.evaluation.scoring import flags_by_task, join_ranks, metrics_of, prepare_evaluators, score
    from trainloop.evaluation.settings import Candidate, names_test_rows, own_test_rows
    from trainloop.models.memory.allocator import release_memory
    from trainloop.tasks.snapshots import open_model
    from trainloop.tasks.tools import ending_tool_processes

    name, base_model = fspath(model), given.pop("model_name", None)
    by_task = []
    with closing(join_ranks(given)) as world, ending_tool_processes():
        export = open_model(name, base_model, given.get("trust_remote_code", False), given.get("task"))
        if not names_test_rows(given):
            given = own_test_rows([export]) | given
        needs_metrics = bool(given.get("metrics"))
        for flags in flags_by_task(export, given, world):
            evaluators, _ = prepare_evaluators({name: Candidate.alone(export)}, export, flags, world, needs_metrics)
            by_task.append(score(evaluators.pop(name), world))
            release_memory()
            needs_metrics = False  # the other sets may be plain text

    metrics = metrics_of(by_task)
    if generations := [each for scored in by_task for each in scored.evaluation.generations]:
        metrics["generations"] = generations
    return metrics
