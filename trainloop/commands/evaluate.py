"""`trainloop evaluate`."""

from collections.abc import Sequence
from contextlib import closing

from trainloop.config.parser import settings_parser
from trainloop.parallel.environment import find_position
from trainloop.parallel.launcher import launch_ranks


def main(argv: Sequence[str]) -> int:
    parser = settings_parser(
        "trainloop evaluate", "Score a model on --test-path, or on its run's test rows, encoded as in training."
    )
    parser.add_argument("model", metavar="MODEL", help="A run's output folder, a checkpoint, an adapter, or any model.")
    given = parser.parse(argv)
    if (given.get("num_devices") or 1) > 1 and find_position() is None:
        return launch_ranks(given["num_devices"], ["evaluate", *argv], module="trainloop")[0]
    from trainloop.evaluation.scoring import (
        choose_rows,
        config_to_score,
        join_ranks,
        open_tests,
        own_test_rows,
        score,
    )
    from trainloop.monitor.metrics import to_json
    from trainloop.tasks.find import find_grader
    from trainloop.tasks.snapshots import open_model
    from trainloop.training.evaluation import Evaluator

    name, base_model = given.pop("model"), given.pop("model_name", None)
    with closing(join_ranks(given)) as world:
        export = open_model(name, base_model, given.get("trust_remote_code", False), given.get("task"))
        if not given.get("test_path"):
            given = own_test_rows(export) | given
        task, tests = open_tests(config_to_score(export, given), world)
        choose_rows({name: tests}, {name: export}, task.config.data)
        grader = find_grader(task, tests, given.get("metrics"))
        result = score(Evaluator(task, tests, grader), world).evaluation

    if result.generations:
        result.metrics["generations"] = result.generations
    if world.is_main:
        print(to_json(result.metrics, indent=2))
    return 0
