"""metrics.jsonl, and the JSON that it and summary.json are written in."""

import json
import os
import re
from pathlib import Path
from typing import Any

Event = dict[str, Any]

TIME_LABELS = {"data_time": "data", "fwd_time": "forward", "bwd_time": "backward", "optim_step_time": "optimiser"}
TIME_LABELS |= {"eval_time": "evaluation", "save_time": "saving"}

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
        except ValueError:
            continue
        if isinstance(event, dict) and {"event", "step"} <= event.keys():
            events.append(event)
    return events


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __call__(self, event: Event) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(to_json(event) + "\n")

    def sync(self) -> None:
        """Called before a save, so that no checkpoint is ahead of the metrics after a power cut."""
        with self.path.open("a") as file:
            os.fsync(file.fileno())
