"""What the experiments share."""

import argparse
import json
from pathlib import Path

import numpy as np

from trainloop.config.flags import config_from_dict
from trainloop.models.device_setup import DeviceSetup
from trainloop.training.plan import make_plan


def arguments(description, model, data):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help=data)
    parser.add_argument("--model", default=model)
    parser.add_argument("--output-dir", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--settings", type=json.loads, default={}, help="changes to the recipe, as JSON")
    return parser


def read_rows(path):
    text = path.read_text(encoding="utf-8")
    return (
        json.loads(text) if text.lstrip().startswith("[") else [json.loads(line) for line in text.split("\n") if line]
    )


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def loaded_task(**settings):
    """A task with its weights, for scoring row by row."""
    plan = make_plan(config_from_dict(settings | {"output_dir": "unused"}))
    plan.task.load(DeviceSetup(), plan.data)
    return plan.task.eval()


def interval(totals, counts=None):
    """The mean, and its 95% bootstrap interval over the independent items, as text."""
    totals = np.asarray(totals, dtype=float)
    counts = np.ones_like(totals) if counts is None else np.asarray(counts)
    draws = np.random.default_rng(0).integers(len(totals), size=(4000, len(totals)))
    means = totals[draws].sum(1) / counts[draws].sum(1)
    return f"{totals.sum() / counts.sum():.3f} ({central_range(means)})"


def central_range(values):
    """That of the middle 95%, as text."""
    low, high = np.percentile(values, [2.5, 97.5])
    return f"{low:.3f} to {high:.3f}"


def print_row(*cells):
    print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)
