"""`trainloop check`: what a run would train on and need, without loading weights."""

import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trainloop.config import Config
from trainloop.flags import config_from_dict, settings_parser

if TYPE_CHECKING:
    from trainloop.data.dataset import Data
    from trainloop.tasks.base import Task

SAMPLE_ROWS, SHOWN_CHARACTERS, HISTOGRAM_BINS = 3, 400, 8


def main(argv: Sequence[str]) -> int:
    parser = settings_parser("trainloop check", "Show what these training flags would do. Trains and writes nothing.")
    config = config_from_dict(parser.parse(argv), fallback={"output_dir": "unused"})
    import torch

    from trainloop.backends.base import resolve_precision
    from trainloop.backends.ds_config import adopt_ds_config
    from trainloop.model.placement import Placement
    from trainloop.monitor.progress import configure_logging
    from trainloop.tasks import prepare_task

    configure_logging(is_main=True)
    ranks = config.num_devices or 1
    adopt_ds_config(config, ranks)
    config.settle_global_batch_size(ranks)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision = resolve_precision(config.mx, device) if config.mx == "auto" else config.mx
    placement = Placement(device, precision, ranks_per_device=ranks, memory_limit=config.memory_limit)
    task, data = prepare_task(config)
    schedule = task.make_schedule(data)
    sections = {
        "Sample rows, with the scored tokens between [[ and ]]": _samples(task, data),
        "Tokens per training row": _histogram(data.train.tokens),
        "Rows": _rows(data, schedule.draws),
        "Updates": f"{schedule.total_steps} of {config.global_batch_size} rows; {schedule.steps_per_epoch} per epoch.",
        **task.describe(),
    }
    if shape := task.shape():
        sections[f"Estimated memory per device: {ranks} x {device.type}, --mx {precision}"] = _memory(
            config, shape, placement, data
        )
    for title, text in sections.items():
        print(f"\n== {title}\n{text}")
    return 0


def _samples(task: "Task", data: "Data") -> str:
    def piece(text: str, scored: bool) -> str:
        if len(text) > SHOWN_CHARACTERS:
            text = f"{text[: SHOWN_CHARACTERS // 2]} ... {text[-SHOWN_CHARACTERS // 2 :]}"
        text = re.sub(
            r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text
        )  # no terminal commands
        if not scored:
            return text
        return f"\x1b[32m[[{text}]]\x1b[0m" if sys.stdout.isatty() else f"[[{text}]]"

    examples = [part.fetch(row) for part in data.train.parts for row in range(min(SAMPLE_ROWS, len(part.positions)))]
    return "\n\n".join(f"-- {e.source}\n" + "".join(piece(*each) for each in task.show(e)) for e in examples)


def _histogram(tokens: Any) -> str:
    import numpy as np

    low, high = int(tokens.min()), int(tokens.max())
    width = (high - low) // HISTOGRAM_BINS + 1
    counts = np.bincount((tokens - low) // width)
    bars = [
        f"{low + index * width:>6} - {low + (index + 1) * width - 1:<6} {count:>9,} "
        f"{'#' * -int(-40 * count // counts.max())}"
        for index, count in enumerate(counts)
    ]
    return "\n".join([*bars, f"Median {np.median(tokens):.0f}, longest {high}, {tokens.sum():,} in all."])


def _rows(data: "Data", draws: list[int]) -> str:
    import numpy as np

    lines = []
    for index, part in enumerate(data.parts):
        statistics, rows = part.statistics, len(part.positions)
        role = f"training, {draws[index]:,} drawn per epoch" if index < len(draws) else "test"
        lines.append(f"{part.name} ({role}): {rows:,} rows, {statistics.describe_formats()}")
        findings = [f"{count:,} {note}" for note, count in statistics.notes.items()]
        findings += [f"{count:,} dropped because {reason}" for reason, count in statistics.dropped.items()]
        findings += [f"{statistics.bad:,} bad rows skipped"] * bool(statistics.bad)
        hashes = part.column("hash")
        repeats = np.setdiff1d(np.arange(rows), np.unique(hashes, return_index=True)[1])
        if len(repeats):
            findings.append(f"{len(repeats):,} repeat an earlier row; the first is {part.fetch(repeats[0]).source}")
        if index >= len(draws) and (leaked := len(data.leaked(part))):
            findings.append(f"{leaked:,} also occur in training")
        lines += [f"  {finding}" for finding in findings or ["none cut, dropped or repeated"]]
    return "\n".join(lines)


def _memory(config: Config, shape: Any, placement: Any, data: "Data") -> str:
    from trainloop.model.estimate import estimate_memory

    estimates = estimate_memory(config, shape, placement, data.train.tokens)
    lines = [
        f"{backend:>14} {size / 1e9:7.1f} GB" + "  (does not fit)" * (size > placement.memory)
        for backend, size in estimates.items()
    ]
    return "\n".join(
        [*lines, f"Each device here has {placement.memory / 1e9:.1f} GB; --memory-limit and -nd plan for others."]
    )
