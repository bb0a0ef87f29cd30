"""`trainloop compare`."""

import logging
from collections.abc import Sequence
from contextlib import closing
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from trainloop.commands.folders import check_page, write_page
from trainloop.commands.from_python import Findings, flags_to_score
from trainloop.config.parser import settings_parser
from trainloop.config.stored import BASE, SCORING_SETTINGS
from trainloop.errors import UsageError
from trainloop.parallel.environment import find_position
from trainloop.parallel.launcher import launch_ranks

logger = logging.getLogger(__name__)

_SETTINGS = SCORING_SETTINGS - {"baseline"} | {"measure_forgetting"}


def main(argv: Sequence[str]) -> int:
    description = "Score each run and the model that it started as on the same rows: --test-path, or a run's own."
    parser = settings_parser("trainloop compare", description, only=_SETTINGS)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Output folders, checkpoints, adapters or models.")
    parser.add_argument("--baseline", metavar="RUN", help=f"Compare with this instead, or with {BASE}: the bare model.")
    parser.add_argument("--slice-by", metavar="COLUMN", help="Add a line for each value of this column.")
    parser.add_argument("--output", help="The page to write. Default: compare.html.")
    parser.add_argument("--json", action="store_true", help="Print each model's metrics as JSON, instead of the table.")
    given = parser.parse(argv)
    position = find_position()
    if (given.get("num_devices") or 1) > 1 and position is None:
        return launch_ranks(given["num_devices"], ["compare", *argv], module="trainloop").status
    as_json = given.pop("json", False)
    found = compare(*given.pop("runs"), **{"output": "compare.html"} | given)
    from trainloop.monitor.events import to_json

    if position is None or position.rank == 0:
        print(to_json(found, indent=2) if as_json else found)
    return 0


def compare(
    *runs: str | PathLike[str],
    baseline: str | PathLike[str] | None = None,
    slice_by: str | None = None,
    output: str | PathLike[str] | None = None,
    **settings: Any,
) -> Findings:
    """The metrics of each run and of the model that it started as, by model. They print as the table of verdicts.

    It takes the flags of `trainloop compare` as keywords. With `output`, it writes the page too.
    """
    given = flags_to_score("compare", runs, baseline, settings, _SETTINGS)
    baseline = None if baseline is None else fspath(baseline)
    names = [name for name in dict.fromkeys(fspath(run) for run in runs) if name != baseline]
    page = None if output is None else check_page(Path(output))
    if not names:
        raise UsageError(f"{baseline or BASE} is the baseline. Name another run to compare with it.")
    if BASE in names:
        raise UsageError(f"The baseline is listed as {BASE}, so write the run of that name as ./{BASE}.")
    from trainloop.commands.show_comparison import as_page, as_table, compare_sets, values_by_model
    from trainloop.evaluation.compare import score_runs
    from trainloop.evaluation.scoring import join_ranks
    from trainloop.tasks.tools import ending_tool_processes

    with closing(join_ranks(given)) as world, ending_tool_processes():
        results = score_runs(names, baseline, slice_by, given, world)
    sets = [compared for each in results for compared in compare_sets(each)]
    found = Findings(values_by_model(results, sets), as_table(sets))
    if page and world.is_main:
        write_page(page, as_page(sets))
        logger.info("The rows are side by side in %s.", page)
    return found
