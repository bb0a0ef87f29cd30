"""`trainloop compare`."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from trainloop.commands.folders import check_page, write_page
from trainloop.config.parser import settings_parser
from trainloop.config.stored import BASE, SCORING_SETTINGS
from trainloop.errors import UsageError
from trainloop.parallel.environment import find_position
from trainloop.parallel.launcher import launch_ranks

logger = logging.getLogger(__name__)


def main(argv: Sequence[str]) -> int:
    description = "Score each run and the model that it started as on the same rows: --test-path, or a run's own."
    settings = SCORING_SETTINGS - {"baseline"} | {"measure_forgetting"}
    parser = settings_parser("trainloop compare", description, only=settings)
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
    from trainloop.evaluation.compare import score_runs
    from trainloop.evaluation.scoring import join_ranks
    from trainloop.monitor.events import to_json
    from trainloop.tasks.tools import ending_tool_processes

    column = given.pop("slice_by", None)
    with closing(join_ranks(given)) as world, ending_tool_processes():
        results = score_runs(names, baseline, column, given, world)
    if not world.is_main:
        return 0

    sets = [compared for each in results for compared in compare_sets(each)]
    print(to_json(values_by_model(results, sets), indent=2) if as_json else as_table(sets))
    write_page(page, as_page(sets))
    logger.info("The rows are side by side in %s.", page)
    return 0
