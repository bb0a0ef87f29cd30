"""metrics.jsonl, and the JSON that it and summary.json are written in."""

import json
import logging
import os
import re
from pathlib import Path
from typing import IO, Any

logger = logging.getLogger(__name__)

Event = dict[str, Any]

TIME_LABELS = {"data_time": "data", "fwd_time": "forward", "bwd_time": "backward", "optim_step_time": "optimiser"}
TIME_LABELS |= {"eval_time": "evaluation", "save_time": "saving"}
SAMPLING_LABELS = {"sampling_time": "sampling", "reward_time": "rewards"}  # only some tasks have these

_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]|\\.)*"|NaN|Infinity')


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which every parser reads: NaN becomes null, and infinity 1e999."""
    replacements = {"NaN": "null", "Infinity": "1e999"}
    return _STRING_OR_CONSTANT.sub(lambda found: replacements.get(found[0], found[0]), json.dumps(value, indent=indent))


def read_events(path: Path) -> list[Event]:
    """The whole lines of a metrics file; a kill may have cut the last one short."""
    if not path.exists():
        return []
    events = []
    for line in path.read_bytes().splitlines():
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(event, dict) and isinstance(event.get("event"), str) and isinstance(event.get("step"), int):
            events.append(event)
    return events


def warn_of_missing_steps(path: Path, events: list[Event], last_step: int) -> None:
    present = {event["step"] for event in events if event["event"] == "step" and 0 < event["step"] <= last_step}
    if len(present) < last_step:
        first = next(step for step in range(1, last_step + 1) if step not in present)
        logger.warning(
            "%s is cut short or damaged: it lacks %d of %d updates, from update %d on. Its curves will have that gap.",
            path,
            last_step - len(present),
            last_step,
            first,
        )


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __call__(self, event: Event) -> None:
        with self._open() as file:
            file.write(to_json(event) + "\n")

    def sync(self) -> None:
        """Called before a save, so that no checkpoint is ahead of the metrics after a power cut."""
        with self._open() as file:
            os.fsync(file.fileno())

    def _open(self) -> IO[str]:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
        return os.fdopen(os.open(self.path, flags, 0o666), "a", encoding="utf-8")
