"""`trainloop compare`."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from trainloop.commands.folders import check_page, write_page
from trainloop.config.parser import settings_parser
from trainloop.config.tasks import spec_of
from trainloop.errors import UsageError
from trainloop.evaluation.flags import SCORING_SETTINGS
from trainloop.grading.settings import AnswerSettings
from trainloop.parallel.environment import find_position
from trainloop.parallel.launcher import launch_ranks

if TYPE_CHECKING:
    from trainloop.commands.show_comparison import Results
    from trainloop.evaluation.settings import Candidate
    from trainloop.export.exported import Export
    from trainloop.parallel.world import World

logger = logging.getLogger(__name__)

BASE = "base"
DEFAULT_METRICS = ["exact_match", "f1"]


@dataclass
class Group:
    """Runs with their baseline."""

    base_name: str  # as --json lists it
    base_label: str
    base: "Export"
    kind: Literal["start", "bare", "named"]
    runs: dict[str, "Export"]


def main(argv: Sequence[str]) -> int:
    description = "Score each run and the model that it started as on the same rows: --test-path, or a run's own."
    parser = settings_parser("trainloop compare", description, only=SCORING_SETTINGS - {"baseline"})
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Output folders, checkpoints, adapters or models.")
    parser.add_argument("--baseline", metavar="RUN", help=f"Compare with this instead, or with {BASE}: the bare model.")
    parser.add_argument("--slice-by", metavar="COLUMN", help="Add a line for each value of this column.")
    parser.add_argument("--output", help="The page to write. Default: compare.html.")
    parser.add_argument("--json", action="store_true", help="Print each model's metrics as JSON, instead of the table.")
    given = parser.parse(argv)
    baseline, as_json = given.pop("baseline", None), given.pop("json", False)
    names = [name for name in dict.fromkeys(given.pop("runs")) if name != baseline]
    page = check_page(Path(given.pop("output", "compare.html")))
    if not names:
        raise UsageError(f"{baseline} is the baseline. Name another run to compare with it.")
    if BASE in names:
        raise UsageError(f"The baseline is listed as {BASE}, so write the run of that name as ./{BASE}.")
    if (given.get("num_devices") or 1) > 1 and find_position() is None:
        return launch_ranks(given["num_devices"], ["compare", *argv], module="trainloop")[0]
    from trainloop.commands.show_comparison import as_page, as_table, compare_sets, values_by_model
    from trainloop.evaluation.scoring import join_ranks
    from trainloop.monitor.metrics import to_json

    column = given.pop("slice_by", None)
    with closing(join_ranks(given)) as world:
        results = _score_all(names, baseline, column, given, world)
    if not world.is_main:
        return 0

    sets = [compared for each in results for compared in compare_sets(each)]
    print(to_json(values_by_model(results, sets), indent=2) if as_json else as_table(sets))
    write_page(page, as_page(sets))
    logger.info("The rows are side by side in %s.", page)
    return 0


def _score_all(
    names: list[str], baseline: str | None, column: str | None, given: dict[str, Any], world: "World"
) -> list["Results"]:
    from trainloop.commands.show_comparison import Results
    from trainloop.evaluation.scoring import HasGuesses, flags_by_task, prepare_evaluators, score, score_guesses
    from trainloop.evaluation.settings import own_test_rows, scored_like, task_to_score
    from trainloop.evaluation.slices import find_slices
    from trainloop.models.memory.allocator import release_memory
    from trainloop.tasks.snapshots import open_model

    how = given.pop("model_name", None), given.get("trust_remote_code", False), given.get("task")
    runs = {name: open_model(name, *how) for name in names}
    named = open_model(baseline, *how) if baseline and baseline != BASE else None
    groups = _groups(runs, named, baseline == BASE, given.get("task"))
    trained = [run for run in [*filter(None, [named]), *runs.values()] if run.record] or list(runs.values())
    task = trained[-1].settings.get("task")
    by_rank = sorted([*runs.values(), *filter(None, [named])], key=lambda run: run.settings.get("task") != task)
    lead = by_rank[0]
    if not given.get("test_path"):
        given = own_test_rows(by_rank) | given

    prepared = []  # all of them first, so that a mistake shows before any model is scored
    for index, flags in enumerate(flags_by_task(lead, given, world)):
        required, task = flags.get("metrics") if index == 0 else None, task_to_score(lead, flags)
        flags = _default_metrics(by_rank, task) | (scored_like(named, task) if named else {}) | flags
        prepared.append(prepare_evaluators(_candidates(groups), lead, flags, world, required))
    tests = {name: rows for evaluators, _ in prepared for name, rows in evaluators[names[-1]].tests.items()}
    slices = find_slices(tests, column, given.get("max_test_rows"))

    results = []
    for evaluators, accounts in prepared:
        for group in groups:
            guesses = score_guesses(evaluators[group.base_name])
            is_untrained = bool(guesses) and cast(HasGuesses, evaluators[group.base_name].task).has_new_head
            scored = {}
            for name in [group.base_name, *group.runs]:
                logger.info("Scoring %s.", name if name in group.runs else group.base_label)
                scored[name] = score(evaluators.pop(name), world)  # taken out, so that its model is freed
                release_memory()
            label, base = group.base_label, scored.pop(group.base_name)
            if is_untrained:  # it is only one more guess, and a weak one
                guesses[label] = base
                label, base = next(iter(guesses.items()))
            results.append(Results(group.base_name, label, base, scored, list(guesses.values()), accounts, slices))
    return results


def _groups(runs: dict[str, "Export"], named: "Export | None", wants_bare: bool, task: str | None) -> list[Group]:
    """Runs that started as the same model share one."""
    from trainloop.evaluation.baselines import bare_model, model_at_start

    if named:
        return [Group(BASE, named.name, named, "named", runs)]
    trained = [name for name, run in runs.items() if run.record or run.adapter] or list(runs)[:1]
    groups: dict[tuple[str, bool], Group] = {}
    for name in trained:
        run = runs[name]
        start = bare_model(run) if wants_bare else model_at_start(run, task)
        label = _from_here(start.name) if start.history.stages else BASE
        group = Group(f"start of {name}" if groups else BASE, label, start, "bare" if wants_bare else "start", {})
        is_in_4bit = bool(run.adapter and run.adapter.quantisation())
        groups.setdefault((start.history.checksum or start.name, is_in_4bit), group).runs[name] = run
    next(iter(groups.values())).runs |= {name: run for name, run in runs.items() if name not in trained}
    return list(groups.values())


def _from_here(name: str) -> str:
    return str(Path(name).relative_to(Path.cwd())) if Path(name).is_relative_to(Path.cwd()) else name


def _candidates(groups: list[Group]) -> dict[str, "Candidate"]:
    from trainloop.evaluation.settings import Candidate

    candidates = {}
    for group in groups:
        runs = list(group.runs.values())
        reference = (runs[0], False) if group.kind == "start" else (group.base, True)
        candidates[group.base_name] = Candidate(
            group.base, group.base if group.kind == "named" else runs[0], *reference
        )
        candidates |= {name: Candidate(run, run, *reference) for name, run in group.runs.items()}
    return candidates


def _default_metrics(runs: list["Export"], task: str) -> dict[str, Any]:
    if AnswerSettings not in spec_of(task).groups:
        return {}
    names = [name for run in runs for name in run.settings.get("metrics") or []] or DEFAULT_METRICS
    return {"metrics": list(dict.fromkeys([*names, "tool_call"]))}  # it drops out without tools
