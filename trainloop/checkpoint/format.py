"""A checkpoint's manifest, and the checksums that it holds of the tensor files beside it.

docs/checkpoints.md describes the format. It is a promise: every later version must read it.
"""

import hashlib
import json
import math
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from trainloop.checkpoint.atomic import write_file
from trainloop.config.migrations import upgraded_manifest
from trainloop.errors import UsageError
from trainloop.models.integrity import file_checksum
from trainloop.models.memory.budget import Budget

FORMAT_VERSION = 2
MANIFEST = "manifest.json"

Manifest = dict[str, Any]
_KINDS: dict[str, Any] = dict.fromkeys(("files", "settings", "data", "identity", "layout"), dict)
_KINDS |= {"format_version": int, "total_steps": int, "timed": bool, "loss_scale": dict | None}


class Damaged(Exception):
    """A checkpoint that does not match its checksums."""


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION} | manifest
    write_file(folder / MANIFEST, json.dumps(content | {"sha256": _manifest_checksum(content)}))


def read_manifest(folder: Path) -> Manifest:
    """Its entries have today's names, whichever format the checkpoint has."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise Damaged(f"{MANIFEST} is missing or unreadable") from None
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{folder} has checkpoint format {version}, and this trainloop reads formats up to {FORMAT_VERSION}. "
            "Upgrade trainloop to resume it."
        )
    if manifest.pop("sha256", None) != _manifest_checksum(manifest):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    if not _is_well_formed(manifest):
        raise Damaged(f"{MANIFEST} lacks entries, or has some of the wrong kind")
    return upgraded_manifest(manifest)


def _is_well_formed(manifest: Manifest) -> bool:
    try:
        state = TrainState.from_json(manifest["state"])
        budgets = [Budget(**budget) for budget in manifest["budgets"]]
        return (
            all(isinstance(manifest[name], kind) for name, kind in _KINDS.items())
            and isinstance(manifest.get("task", {}), dict)
            and all(isinstance(name, str) for name in manifest.get("optimizer", {"state": []})["state"])
            and state.is_well_formed()
            and len(budgets) == manifest["layout"]["world_size"]
            and all(
                Path(name).name == name and {"bytes", "sha256"} <= file.keys()
                for name, file in manifest["files"].items()
            )
            and (manifest["format_version"] == 1 or _holds_each_element_once(manifest))
        )
    except (KeyError, TypeError, AttributeError, ValueError):
        return False


def _holds_each_element_once(manifest: Manifest) -> bool:
    spans = defaultdict(list)
    for file in manifest["files"].values():
        for key, (start, stop) in file["spans"].items():
            spans[key].append((start, stop))
    for key, shape in manifest["shapes"].items():
        ordered = sorted(spans.pop(key, []))
        starts, stops = [start for start, _ in ordered], [stop for _, stop in ordered]
        if [*starts, math.prod(shape)] != [0, *stops]:
            return False
    return not spans


def verify_checkpoint(folder: Path, rank: int = 0, world_size: int = 1) -> Manifest:
    """Each rank verifies its part of the files. On the layout that saved them, those are the ones it will read."""
    manifest = read_manifest(folder)
    has_same_ranks = manifest["layout"]["world_size"] == world_size
    for number, (name, expected) in enumerate(manifest["files"].items()):
        verifier = expected["rank"] if has_same_ranks and "rank" in expected else number % world_size
        if world_size == 1 or verifier == rank:
            _verify_file(folder / name, expected)
    return manifest


def _verify_file(path: Path, expected: dict[str, Any]) -> None:
    try:
        if not path.is_file() or path.stat().st_size != expected["bytes"]:
            raise Damaged(f"{path.name} is missing or has the wrong size")
        if file_checksum(path) != expected["sha256"]:
            raise Damaged(f"{path.name} does not match its checksum")
    except PermissionError:  # it may well be whole, so no earlier one is to take its place
        raise UsageError(f"Cannot read {path}: permission denied. Have its owner run chmod a+r on it.") from None
    except OSError as error:
        raise Damaged(f"{path.name} cannot be read: {error.strerror}") from None


def _manifest_checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


class Ranking(NamedTuple):
    """What says which evaluation is best."""

    metric: str
    higher_is_better: bool


@dataclass
class TrainState:
    step: int = 0  # updates done; with the seed and the global batch size, this is the position in the data
    position: dict[str, Any] = field(default_factory=dict)  # but a stream needs more
    evaluation_done: bool = True  # that of this step, if it has one
    skipped_updates: int = 0
    skipped_in_a_row: int = 0
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # the best and the last, each with its "step"
    dropped_since_best: int = 0  # how many evaluations lay between those two
    scoring: dict[str, Any] = field(default_factory=dict)  # all that their scores depend on, besides the weights
    rescored: dict[str, float] = field(default_factory=dict)  # by step, for checkpoints from before that last changed
    forgetting: dict[str, float] = field(default_factory=dict)  # of the best "step", if that is to be exported
    totals: dict[str, dict[str, float]] = field(default_factory=lambda: {"run": {}, "epoch": {}})
    tracker_runs: dict[str, str] = field(default_factory=dict)  # the id of this run at each tracker

    def to_json(self) -> dict[str, Any]:
        """In a manifest, `evaluation_done` is called "settled"."""
        stored = asdict(self)
        stored["settled"] = stored.pop("evaluation_done")
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        fields = dict(stored)
        return cls(evaluation_done=fields.pop("settled", True), **fields)

    def is_well_formed(self) -> bool:
        counts = [self.step, self.skipped_updates, self.skipped_in_a_row, self.dropped_since_best]
        counts += [evaluation["step"] for evaluation in self.evaluations]
        totals = [total for span in ("run", "epoch") for total in self.totals[span].values()]
        totals += [*self.rescored.values(), *self.forgetting.values()]
        if not (isinstance(self.scoring, dict) and all(map(str.isdecimal, self.rescored))):
            return False
        if not all(isinstance(run, str) for run in self.tracker_runs.values()):
            return False
        return all(type(count) is int for count in counts) and all(isinstance(total, int | float) for total in totals)

    def count_update(self, was_applied: bool) -> None:
        self.step += 1
        self.evaluation_done = False
        if was_applied:
            self.skipped_in_a_row = 0
        else:
            self.skipped_updates += 1
            self.skipped_in_a_row += 1

    def add_evaluation(self, metrics: dict[str, Any], ranking: Ranking) -> None:
        """Of this step. Every checkpoint holds the list, so it must not grow with the run; metrics.jsonl has all."""
        self.evaluations.append({"step": self.step} | metrics)
        best_step = self.best_step(ranking)
        since_best = 0 if best_step == self.step else self.evaluations_since_best(ranking)
        self.evaluations = [kept for kept in self.evaluations if kept["step"] in (best_step, self.step)]
        self.dropped_since_best = max(0, since_best - 1)

    def evaluations_since_best(self, ranking: Ranking) -> int:
        best_step = self.best_step(ranking) or 0
        return self.dropped_since_best + sum(later["step"] > best_step for later in self.evaluations)

    def scores(self, ranking: Ranking) -> dict[int, float]:
        """By step, with the best lowest. A result that is not finite is no score."""
        values = {evaluation["step"]: evaluation.get(ranking.metric) for evaluation in self.evaluations}
        sign = -1 if ranking.higher_is_better else 1
        numbers = {step: value for step, value in values.items() if isinstance(value, int | float)}
        return {step: sign * value for step, value in numbers.items() if math.isfinite(value)}

    def best_step(self, ranking: Ranking) -> int | None:
        """The earliest of the best evaluated steps, the untrained start aside."""
        scores = self.scores(ranking)
        return min(sorted(scores.keys() - {0}), key=scores.__getitem__, default=None)

    def evaluation_at(self, step: int) -> dict[str, Any]:
        return next((evaluation for evaluation in reversed(self.evaluations) if evaluation["step"] == step), {})
