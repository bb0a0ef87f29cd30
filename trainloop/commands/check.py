"""`trainloop check`: what a run would train on and need, without loading weights."""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict
from trainloop.config.parser import settings_parser
from trainloop.config.resolve import resolve
from trainloop.parallel.launch_settings import read_launch_settings

if TYPE_CHECKING:
    from trainloop.data.dataset import Data
    from trainloop.tasks.base import Task

SAMPLE_ROWS, SHOWN_CHARACTERS, HISTOGRAM_BINS = 3, 400, 8
_TERMINAL_COMMANDS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(argv: Sequence[str]) -> int:
    parser = settings_parser("trainloop check", "Show what these training flags would do. Trains and writes nothing.")
    config = config_from_dict(parser.parse(argv), fallback={"output_dir": "unused"})
    import torch

    from trainloop.models.device_setup import DeviceSetup
    from trainloop.monitor.progress import configure_logging
    from trainloop.parallel.devices import fastest_precision
    from trainloop.tasks.find import prepare_task

    configure_logging(is_main=True)
    ranks = config.hardware.num_devices or 1
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    launch = read_launch_settings(config.hardware)
    config = resolve(config, replace(launch, world_size=ranks, fastest_precision=fastest_precision(device)))
    precision = config.hardware.mx
    setup = DeviceSetup(device, precision, ranks_per_device=ranks, memory_limit=config.hardware.memory_limit)
    task, data = prepare_task(config)
    schedule = task.make_schedule(data)
    updates = f"{schedule.total_steps} of {schedule.global_batch_size} rows; {schedule.steps_per_epoch} per epoch."
    sections = {
        "Sample rows, with the scored tokens between [[ and ]]": _samples(task, data),
        "Tokens per training row": _histogram(data.train.tokens),
        "Rows": _rows(data, schedule.draws),
        "Updates": updates,
        **task.describe(),
    }
    if shape := task.shape():
        title = f"Estimated memory per device: {ranks} x {device.type}, --mx {precision}"
        sections[title] = _memory(task.config, shape, setup, data)
    for title, text in sections.items():
        print(f"\n== {title}\n{text}")
    return 0


def _samples(task: "Task", data: "Data") -> str:
    def piece(text: str, scored: bool) -> str:
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
        text = _TERMINAL_COMMANDS.sub(lambda found: ascii(found[0])[1:-1], text)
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


def _rows(data: "Data", draws: list[int]) -> str:
    import numpy as np

    lines = []
    for index, part in enumerate(data.parts):
        statistics, rows = part.statistics, len(part.positions)
        role = f"training, {draws[index]:,} drawn per epoch" if index < len(draws) else "test"
        lines.append(f"{part.name} ({role}): {rows:,} rows, {statistics.describe_formats()}")
        findings = [*part.findings.facts, *part.findings.warnings]
        if statistics.bad:
            findings.append(f"{statistics.bad:,} bad rows skipped")
        hashes = part.column("hash")
        repeats = np.setdiff1d(np.arange(rows), np.unique(hashes, return_index=True)[1])
        if len(repeats):
            findings.append(f"{len(repeats):,} repeat an earlier row; the first is {part.fetch(repeats[0]).source}")
        if index >= len(draws) and (leaked := len(data.leaked(part))):
            findings.append(f"{leaked:,} also occur in training")
        lines += [f"  {finding}" for finding in findings or ["none cut, dropped or repeated"]]
    return "\n".join(lines)


def _memory(config: Config, shape: Any, setup: Any, data: "Data") -> str:
    from trainloop.models.memory.estimate import estimate_memory

    estimates = estimate_memory(config, shape, setup, data.train.tokens)
    lines = []
    for engine, size in estimates.items():
        verdict = "  (does not fit)" if size > setup.memory else ""
        lines.append(f"{engine:>14} {size / 1e9:7.1f} GB{verdict}")
    lines.append(f"Each device here has {setup.memory / 1e9:.1f} GB; --memory-limit and -nd plan for others.")
    return "\n".join(lines)
