"""`trainloop compare`."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainloop.commands.folders import check_page, write_page
from trainloop.config.parser import settings_parser
from trainloop.config.tasks import TASKS, spec_of
from trainloop.errors import UsageError
from trainloop.parallel.environment import find_position
from trainloop.parallel.launcher import launch_ranks
from trainloop.tasks.answers.settings import AnswerSettings

if TYPE_CHECKING:
    from trainloop.config.config import Config
    from trainloop.export.exported import Export

logger = logging.getLogger(__name__)

BASE = "base"
DEFAULT_METRICS = ["exact_match", "f1"]


def main(argv: Sequence[str]) -> int:
    parser = settings_parser(
        "trainloop compare", "Score the base model and each run on the same rows: --test-path, or the first run's own."
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Output folders, checkpoints, adapters or models.")
    parser.add_argument("--output", help="The page to write. Default: compare.html.")
    parser.add_argument("--json", action="store_true", help="Print each model's metrics as JSON, instead of the table.")
    given = parser.parse(argv)
    names, as_json = list(dict.fromkeys(given.pop("runs"))), given.pop("json", False)
    page = check_page(Path(given.pop("output", "compare.html")))
    if BASE in names:
        raise UsageError(f"The base model is listed as {BASE}, so write the run of that name as ./{BASE}.")
    if (given.get("num_devices") or 1) > 1 and find_position() is None:
        return launch_ranks(given["num_devices"], ["compare", *argv], module="trainloop")[0]
    from trainloop.commands.scoring import join_ranks, score
    from trainloop.commands.show_comparison import as_page, as_table, compare_sets, values_by_model
    from trainloop.models.memory.allocator import release_memory
    from trainloop.monitor.metrics import to_json
    from trainloop.tasks.snapshots import open_model

    with closing(join_ranks(given)) as world:
        base_name, trusts = given.pop("model_name", None), given.get("trust_remote_code", False)
        exports = {name: open_model(name, base_name, trusts, given.get("task")) for name in names}
        scored = {}
        for name, config in _configs(exports, given).items():
            logger.info("Scoring %s.", f"the base model, {config.model.model_name}" if name == BASE else name)
            scored[name] = score(config, world, given.get("metrics"))
            release_memory()
    if not world.is_main:
        return 0

    base = scored.pop(BASE)
    sets = compare_sets(base, scored)
    print(to_json(values_by_model({BASE: base} | scored, sets), indent=2) if as_json else as_table(sets))
    write_page(page, as_page(sets, list(scored)))
    logger.info("The rows are side by side in %s.", page)
    return 0


def _configs(exports: dict[str, "Export"], given: dict[str, Any]) -> dict[str, "Config"]:
    """The base model gets the first run's prompts, with its columns and its system prompt."""
    from trainloop.commands.scoring import config_to_score, own_test_rows
    from trainloop.export.exported import Export

    first, *others = exports.values()
    if not given.get("test_path"):
        given = own_test_rows(first) | given
        if any(export.run_folder != first.run_folder for export in others):
            logger.warning("The rows are those of %s. The other runs may have been trained on them.", first.name)
    for export in others:
        if export.record.get("base_model") != first.record.get("base_model"):
            logger.warning("%s started from another model. It is compared with that of %s.", export.name, first.name)

    runs_metrics = [name for export in exports.values() for name in export.settings.get("metrics") or []]
    metrics = list(dict.fromkeys(runs_metrics)) or DEFAULT_METRICS

    def settings(export: Export) -> dict[str, Any]:
        task = given.get("task") or export.settings.get("task") or "lm"
        can_answer = AnswerSettings in spec_of(task).groups if task in TASKS or given.get("task") else False
        return {"metrics": metrics} | given if can_answer else given

    base = Export(first.started_from(), None, first.trust_remote_code)
    configs = {BASE: config_to_score(first, {"revision": first.revision} | settings(first), model=base)}
    return configs | {name: config_to_score(export, settings(export)) for name, export in exports.items()}
