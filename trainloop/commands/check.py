"""`trainloop check`: a run's plan, and the memory that it would need."""

import json
import logging
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from trainloop.commands.from_python import Findings, arguments_of
from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict
from trainloop.config.parser import settings_parser
from trainloop.config.resolve import resolve
from trainloop.config.setting import flag
from trainloop.data.missing import refuse_missing_files
from trainloop.errors import UsageError
from trainloop.monitor.progress import configure_logging
from trainloop.parallel.launch_settings import read_launch_settings

if TYPE_CHECKING:
    from trainloop.data.dataset import Data
    from trainloop.data.schedule import Schedule
    from trainloop.models.device_setup import DeviceSetup
    from trainloop.tasks.base import Task
    from trainloop.training.plan import Plan

logger = logging.getLogger(__name__)

SAMPLE_ROWS, SHOWN_CHARACTERS, HISTOGRAM_BINS = 3, 400, 8
_TERMINAL_COMMANDS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@runtime_checkable
class Describes(Protocol):
    def describe(self) -> dict[str, str]:
        """Further sections, by title."""


@runtime_checkable
class TriesRows(Protocol):
    def try_rows(self, data: "Data", total_steps: int) -> dict[str, str]:
        """Sections that show what the task would do with some rows."""


def main(argv: Sequence[str]) -> int:
    parser = settings_parser(
        "trainloop check", "Show what these training flags would do. It trains nothing, and writes only to the cache."
    )
    parser.add_argument("--plan-for", choices=["cpu", "gpu"], help="Default: this machine, if it can be what is asked.")
    parser.add_argument("--json", action="store_true", help="Print only the plan, as JSON.")
    arguments = parser.parse(argv)
    as_json = arguments.pop("json", False)
    found = check(**arguments)
    print(json.dumps(found, indent=2) if as_json else found)
    return 0


def check(run: str | PathLike[str] | None = None, *, plan_for: str | None = None, **settings: Any) -> Findings:
    """What `train` would do with these arguments: its memory plan as data, which prints with the rows and settings.

    A result of `train`, an output folder or a config file gives the settings that these leave open.
    """
    if plan_for not in (None, "cpu", "gpu"):
        raise UsageError(f"plan_for is {plan_for!r}. Give 'cpu' or 'gpu'.")
    if run is not None:
        settings = arguments_of(run, settings)
    given = config_from_dict(settings, required=())
    folder = given.run.output_dir
    if "output_dir" not in given.explicit:  # the printed command needs one, but model= must not take it for its own
        given, folder = given.with_explicit(output_dir="runs/first"), os.devnull
    refuse_missing_files(given.settings(), given.objects)
    configure_logging(is_main=True)
    from trainloop.training.in_place import ModelObject

    with ModelObject(given, folder, can_rewind=False) as model_object:
        return _findings(model_object.config, plan_for)


def _findings(given: Config, plan_for: str | None) -> Findings:
    from trainloop.commands.show_plan import method_of, plan_methods, plan_table, plan_title, planned_hardware
    from trainloop.models.memory.dry_run import DryRunFailed
    from trainloop.models.memory.model import device_kind
    from trainloop.parallel.devices import check_precision, fastest_precision
    from trainloop.tasks.find import build_task
    from trainloop.training.plan import make_plan

    setup = planned_hardware(given, plan_for)
    precision = "bf16" if setup.is_planned else fastest_precision(setup.device)
    launch = read_launch_settings(given.hardware)
    surroundings = replace(
        launch, world_size=setup.world_size, device_type=setup.device.type, fastest_precision=precision
    )

    plan = make_plan(given, surroundings) if _has_rows_to_check(given) else None
    task = plan.task if plan else build_task(resolve(_with_any_tokenizer(given), surroundings))
    data, schedule = (plan.data, plan.schedule) if plan else (None, None)
    setup = replace(setup, precision=task.config.hardware.mx, compiles=bool(plan and plan.compiles))
    if not setup.is_planned:
        check_precision(setup.precision, setup.device)
    sections = (_plan_sections(given, plan) if plan else {}) | _task_sections(task, data, schedule)

    try:
        methods = plan_methods(task, given, surroundings, data, schedule, setup)
    except DryRunFailed as reason:
        methods, sections[plan_title(setup)] = {}, f"There is none, as the model's code needs real values: {reason}"
    method = method_of(task.config)
    if methods:
        sections |= _fast_path_section(task, setup, data)
        sections[plan_title(setup)] = plan_table(methods, method, setup)
    asked = methods.get(method)
    found = {
        "device": setup.device.type,
        "num_devices": setup.world_size,
        "memory_gb": setup.memory / 1e9,
        "context_gb": device_kind(setup).runtime_bytes / 1e9,
        "mx": setup.precision,
        "method": method,
        "plan": {backend: vars(plan) for backend, plan in asked.plans.items()} if asked else {},
        "recommended": asked.backend if asked and asked.command else None,
        "command": asked.command if asked else None,
        "methods": {name: each.to_json() for name, each in methods.items()},
    }
    if plan:
        found |= {"updates": plan.schedule.total_steps, "settings": plan.config.values_in_use()}
    return Findings(found, "\n".join(f"\n== {title}\n{text}" for title, text in sections.items()))


def _has_rows_to_check(config: Config) -> bool:
    """The memory plan needs only the model's config."""
    folder = Path(config.model.model_name).expanduser()
    is_config_alone = folder.is_dir() and [path.name for path in folder.iterdir()] == ["config.json"]
    if config.data.train_path and not is_config_alone:
        return True
    reason = f"{folder} holds no tokenizer" if config.data.train_path else "There is no --train-path"
    logger.warning("%s, so no rows are checked. The plan is for rows as long as --ctx-len.", reason)
    return False


def _with_any_tokenizer(config: Config) -> Config:
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0}, unk_token="<unk>"))
    stand_in = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<unk>")
    return config.with_objects(replace(config.objects, tokenizer=stand_in))


def _task_sections(task: "Task", data: "Data | None", schedule: "Schedule | None") -> dict[str, str]:
    from trainloop.models.model import Model
    from trainloop.tasks.tools import ending_tool_processes
    from trainloop.user_code import supervised

    sections: dict[str, str] = {}
    model = task.trained_model()
    if data and schedule and isinstance(task, TriesRows):
        with supervised(task.config.run.code_timeout), ending_tool_processes():
            sections |= {title: _harmless(text) for title, text in task.try_rows(data, schedule.total_steps).items()}
    if isinstance(task, Describes):
        sections |= task.describe()
    if isinstance(model, Model):
        sections.setdefault("What trains", model.what_trains)
    return sections


def _fast_path_section(task: "Task", setup: "DeviceSetup", data: "Data | None") -> dict[str, str]:
    from trainloop.models.language_model import LanguageModel

    model = task.trained_model()
    if not isinstance(model, LanguageModel):
        return {}
    verdict = model.self_check(setup, data).verdict()
    return {"Fast path, without sharding": "\n".join([f"{verdict.fast_path}.", *verdict.warnings])}


def _plan_sections(given: Config, plan: "Plan") -> dict[str, str]:
    schedule, data = plan.schedule, plan.data
    updates = f"{schedule.total_steps} of {schedule.global_batch_size} rows"
    if plan.streams:
        roles = ["streamed; a sample of it"] * len(data.train.parts)
    else:
        roles = [f"training, {draws:,} drawn per epoch" for draws in schedule.draws]
        updates += f"; {schedule.steps_per_epoch} per epoch"
    settings = plan.config.settings()
    chosen = [name for name in plan.config.changed(settings) if name not in given.explicit and name != "output_dir"]
    return {
        "Sample rows, with the scored tokens between [[ and ]]": _samples(plan.task, data),
        "Tokens per training row": _histogram(data.train.tokens),
        "Rows": _rows(data, roles),
        "Updates": f"{updates}.",
        "Settings that follow from the others": "\n".join(
            f"{flag(name)} {json.dumps(settings[name])}" for name in chosen
        ),
    }


def _harmless(text: str) -> str:
    return _TERMINAL_COMMANDS.sub(lambda found: ascii(found[0])[1:-1], text)


def _samples(task: "Task", data: "Data") -> str:
    def piece(text: str, scored: bool) -> str:
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
        text = _harmless(text)
        if not scored:
            return text
        return f"\x1b[32m[[{text}]]\x1b[0m" if sys.stdout.isatty() else f"[[{text}]]"

    examples = [part.fetch(row) for part in data.train.parts for row in range(min(SAMPLE_ROWS, len(part.positions)))]
    blocks = []
    for example in examples:
        text = "".join(piece(text, scored) for text, scored in task.show(example))
        blocks.append(f"-- {example.source}\n{text}")
    return "\n\n".join(blocks)


def _histogram(tokens: Any) -> str:
    import numpy as np

    low, high = int(tokens.min()), int(tokens.max())
    width = (high - low) // HISTOGRAM_BINS + 1
    counts = np.bincount((tokens - low) // width)
    bars = []
    for index, count in enumerate(counts):
        start = low + index * width
        bar = "#" * math.ceil(40 * count / counts.max())
        bars.append(f"{start:>6} - {start + width - 1:<6} {count:>9,} {bar}")
    return "\n".join([*bars, f"Median {np.median(tokens):.0f}, longest {high}, {tokens.sum():,} in all."])


def _rows(data: "Data", training_roles: list[str]) -> str:
    import numpy as np

    lines = []
    for index, part in enumerate(data.parts):
        statistics, rows = part.statistics, len(part.positions)
        role = training_roles[index] if index < len(training_roles) else "test"
        lines.append(f"{part.name} ({role}): {rows:,} rows, {statistics.describe_formats()}")
        findings = [*part.findings.facts, *part.findings.warnings]
        if statistics.bad:
            findings.append(f"{statistics.bad:,} bad rows skipped")
        hashes = part.column("hash")
        repeats = np.setdiff1d(np.arange(rows), np.unique(hashes, return_index=True)[1])
        if len(repeats):
            findings.append(f"{len(repeats):,} repeat an earlier row; the first is {part.fetch(repeats[0]).source}")
        if part.seen_left_out:
            findings.append(f"{part.seen_left_out:,} more also occur in training, and are left out")
        if part.seen_scored:
            findings.append(f"{part.seen_scored:,} also occur in training")
        lines += [f"  {finding}" for finding in findings or ["none cut, dropped or repeated"]]
    return "\n".join(lines)
