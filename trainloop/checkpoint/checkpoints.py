"""The checkpoints of one run: which there are, whether they are whole, and which are kept."""

import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainloop.checkpoint.atomic import move_to_free_name, publishing, remove_folder
from trainloop.checkpoint.format import MANIFEST, Damaged, Ranking, TrainState, read_manifest, verify_checkpoint
from trainloop.checkpoint.owned import OwnedFolder, Written
from trainloop.errors import UsageError

TIMED_SAVES_KEPT = 2


class CheckpointFolder(OwnedFolder):
    def written(self) -> Written:
        try:
            return dict.fromkeys([MANIFEST, *read_manifest(self.path)["files"]])
        except (Damaged, UsageError):
            return {}


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __getitem__(self, step: int) -> Path:
        return self.path / f"step-{step:06d}"

    def steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.path.glob("step-*"))
        return sorted(int(match[1]) for match in found if match)

    def fault_in(self, step: int, rank: int = 0, world_size: int = 1) -> str | None:
        """In this rank's part of it."""
        try:
            saved_step = verify_checkpoint(self[step], rank, world_size)["state"]["step"]
        except Damaged as fault:
            return str(fault)
        return None if saved_step == step else f"it is that of step {saved_step}, under another name"

    @contextmanager
    def part_of(self, step: int, rank: int) -> Iterator[Path]:
        """A folder with links to the files that this rank wrote, for it to upload."""
        names = [MANIFEST] if rank == 0 else []
        names += [path.name for path in self[step].glob(f"tensors-{rank:05d}-*")]
        with tempfile.TemporaryDirectory() as part:
            for name in names:
                Path(part, name).symlink_to((self[step] / name).absolute())
            yield Path(part)

    def adopt(self, source: Path) -> None:
        """Copy in a checkpoint that was kept elsewhere."""
        with publishing(self[read_manifest(source)["state"]["step"]]) as draft:
            shutil.copytree(source, draft, dirs_exist_ok=True)

    def set_aside_as_damaged(self, step: int) -> None:
        move_to_free_name(self[step], f"damaged-{self[step].name}")

    def remove(self, step: int) -> None:
        """What the user has put in its place or into it stays, under another name."""
        path = self[step]
        is_folder = path.is_dir() and not path.is_symlink()
        if is_folder and not CheckpointFolder(path).users_files():
            remove_folder(path)
        elif os.path.lexists(path):
            kept = CheckpointFolder(move_to_free_name(path, f"yours-from-{path.name}"))
            if is_folder:
                kept.remove(kept.written())


class Retention:
    """It reads the folder once, so that a save costs the same however many came before."""

    def __init__(self, checkpoints: Checkpoints, limit: int | None, ranking: Ranking) -> None:
        self.checkpoints = checkpoints
        self.limit = limit
        self.ranking = ranking
        self._steps: set[int] = set()  # without a limit, only those that may still be removed, and the newest
        self._timed: set[int] = set()
        self._scores: dict[int, float] = {}
        for step in checkpoints.steps():
            self._steps.add(step)
            with suppress(Damaged):
                manifest = read_manifest(checkpoints[step])
                self._note(TrainState.from_json(manifest["state"]), manifest["timed"])

    def add(self, state: TrainState, timed: bool) -> None:
        """Call it once the checkpoint of this state is whole. It removes those that are no longer wanted."""
        self._steps.add(state.step)
        self._note(state, timed)
        self._scores |= {int(step): score for step, score in state.rescored.items()}
        kept = steps_to_keep(self._steps, self._timed, self._scores, self.limit)
        for step in sorted(self._steps - kept):
            self.checkpoints.remove(step)
        if self.limit is None:
            kept = (kept & self._timed) | set(sorted(kept)[-TIMED_SAVES_KEPT:])
        self._steps = kept
        self._timed &= kept
        self._scores = {step: score for step, score in self._scores.items() if step in kept}

    def _note(self, state: TrainState, timed: bool) -> None:
        if timed:
            self._timed.add(state.step)
        else:
            self._timed.discard(state.step)
        score = state.scores(self.ranking).get(state.step)
        if score is not None:
            self._scores[state.step] = score


def steps_to_keep(
    steps: Collection[int], timed: Collection[int], scores: dict[int, float], limit: int | None
) -> set[int]:
    """`scores` has the best lowest. `timed` are the saves that only the clock asked for."""
    newest_first = sorted(steps, reverse=True)
    if limit is None:  # all, but a week of half-hourly saves would fill any disk
        return set(steps) - set(timed) | set(newest_first[:TIMED_SAVES_KEPT])
    best_first = sorted((step for step in sorted(steps) if step in scores), key=scores.__getitem__)
    unscored = [step for step in newest_first if step not in scores]
    unscored.sort(key=lambda step: step in timed and step != newest_first[0])  # those that were asked for come first
    return {*(best_first + unscored)[:limit], *newest_first[:1]}
