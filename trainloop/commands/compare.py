"""`trainloop compare`."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from trainloop.commands.folders import check_page, write_page
from trainloop.config.parser import settings_parser
from trainloop.config.setting import flag
from trainloop.config.tasks import TASKS, settings_with, spec_of
from trainloop.errors import UsageError
from trainloop.grading.settings import AnswerSettings
from trainloop.parallel.environment import find_position
from trainloop.parallel.launcher import launch_ranks

if TYPE_CHECKING:
    from trainloop.commands.show_comparison import Results
    from trainloop.config.config import Config
    from trainloop.export.exported import Export
    from trainloop.parallel.world import World

logger = logging.getLogger(__name__)

BASE = "base"
DEFAULT_METRICS = ["exact_match", "f1"]


def main(argv: Sequence[str]) -> int:
    description = "Score the base model and each run on the same rows: --test-path, or the first run's own."
    parser = settings_parser("trainloop compare", description, without=["baseline"])
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Output folders, checkpoints, adapters or models.")
    parser.add_argument("--baseline", metavar="RUN", help="Compare with this run, instead of the base model.")
    parser.add_argument("--output", help="The page to write. Default: compare.html.")
    parser.add_argument("--json", action="store_true", help="Print each model's metrics as JSON, instead of the table.")
    given = parser.parse(argv)
    baseline, as_json = given.pop("baseline", None), given.pop("json", False)
    names = [name for name in dict.fromkeys(given.pop("runs")) if name != baseline]
    page = check_page(Path(given.pop("output", "compare.html")))
    if not names:
        raise UsageError(f"{baseline} is the baseline. Name another run to compare with it.")
    if BASE in names:
        raise UsageError(f"The base model is listed as {BASE}, so write the run of that name as ./{BASE}.")
    if (given.get("num_devices") or 1) > 1 and find_position() is None:
        return launch_ranks(given["num_devices"], ["compare", *argv], module="trainloop")[0]
    from trainloop.commands.show_comparison import as_page, as_table, compare_sets, values_by_model
    from trainloop.evaluation.scoring import join_ranks
    from trainloop.monitor.metrics import to_json

    with closing(join_ranks(given)) as world:
        results = _score_all(names, baseline, given, world)
    if not world.is_main:
        return 0

    sets = compare_sets(results)
    print(to_json(values_by_model({BASE: results.base} | results.runs, sets), indent=2) if as_json else as_table(sets))
    write_page(page, as_page(sets, results))
    logger.info("The rows are side by side in %s.", page)
    return 0


def _score_all(names: list[str], baseline: str | None, given: dict[str, Any], world: "World") -> "Results":
    from trainloop.commands.show_comparison import Results
    from trainloop.evaluation.scoring import HasGuesses, choose_rows, open_tests, score, score_guesses
    from trainloop.models.memory.allocator import release_memory
    from trainloop.tasks.find import find_grader
    from trainloop.tasks.snapshots import open_model
    from trainloop.training.evaluation import Evaluator

    base_name, trusts = given.pop("model_name", None), given.get("trust_remote_code", False)
    exports = {name: open_model(name, base_name, trusts, given.get("task")) for name in names}
    if baseline:
        exports[BASE] = open_model(baseline, base_name, trusts, given.get("task"))
    tasks, tests = {}, {}
    for name, config in _configs(exports, given).items():
        tasks[name], tests[name] = open_tests(config, world)
    accounts = choose_rows(tests, exports, tasks[names[0]].config.data)
    evaluators = {}
    for name in list(tasks):  # taken out, so that each model is freed once it is scored
        grader = find_grader(tasks[name], tests[name], given.get("metrics"))
        evaluators[name] = Evaluator(tasks.pop(name), tests[name], grader)
    del grader

    label, scored = baseline or BASE, {}
    guesses = {} if baseline else score_guesses(evaluators[BASE])
    if guesses and cast(HasGuesses, evaluators[BASE].task).has_new_head:
        label, scored[BASE] = next(iter(guesses.items()))
        del evaluators[BASE]
    for name in list(evaluators):
        logger.info("Scoring %s.", (baseline or "the base model") if name == BASE else name)
        scored[name] = score(evaluators.pop(name), world)
        release_memory()
    return Results(label, scored.pop(BASE), scored, list(guesses.values()), accounts)


def _configs(exports: dict[str, "Export"], given: dict[str, Any]) -> dict[str, "Config"]:
    """Unless a run is the baseline, the base model gets the first run's template, prompts and columns."""
    from trainloop.evaluation.scoring import config_to_score, own_test_rows
    from trainloop.export.exported import Export

    first, *others = exports.values()
    if not given.get("test_path"):
        given = own_test_rows(first) | given

    runs_metrics = [name for export in exports.values() for name in export.settings.get("metrics") or []]
    metrics = list(dict.fromkeys([*(runs_metrics or DEFAULT_METRICS), "tool_call"]))  # it drops out without tools

    def settings(export: Export) -> dict[str, Any]:
        task = given.get("task") or export.settings.get("task") or "lm"
        can_answer = AnswerSettings in spec_of(task).groups if task in TASKS or given.get("task") else False
        shared = _way_to_score(export, like=exports.get(BASE, first))
        return shared | ({"metrics": metrics} if can_answer else {}) | given

    configs = {name: config_to_score(export, settings(export)) for name, export in exports.items()}
    if BASE in exports:
        return configs
    for export in others:
        if export.record.get("base_model") != first.record.get("base_model"):
            logger.warning("%s started from another model. It is compared with that of %s.", export.name, first.name)
    base = Export(first.started_from(), None, first.trust_remote_code)
    return {BASE: config_to_score(first, {"revision": first.revision} | settings(first), model=base)} | configs


def _way_to_score(export: "Export", like: "Export") -> dict[str, Any]:
    """The settings in which the two must agree. A DPO loss, for one, falls if only --kl-beta is raised."""
    if export.settings.get("task") != like.settings.get("task"):
        return {}
    names = [name for name in settings_with("defines_score") if export.settings.get(name) != like.settings.get(name)]
    shared = {name: like.settings[name] for name in names if like.settings.get(name) is not None}
    for name, value in shared.items():
        logger.info("%s is scored as %s is, with %s %s.", export.name, like.name, flag(name), value)
    return shared
