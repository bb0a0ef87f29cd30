"""The output folder: who may write to it, what in it is trainloop's, and which checkpoint to resume."""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from trainloop.checkpoint.atomic import ASIDE, publishing, remove_folder, write_file
from trainloop.checkpoint.format import Damaged, Manifest, read_manifest, verify_checkpoint
from trainloop.checkpoint.retention import steps_to_keep
from trainloop.checkpoint.state import TrainState
from trainloop.config.config import Config
from trainloop.config.setting import flag
from trainloop.config.tasks import TASKS
from trainloop.errors import UsageError, abridge
from trainloop.monitor.metrics import read_events, to_json

logger = logging.getLogger(__name__)

LOCK, MARKER, RAY_STORAGE, STOP = ".lock", ".trainloop", ".ray", "STOP"
EXPORT_RECORD = "trainloop.json"
TASK_FILES = tuple(name for spec in TASKS.values() for name in spec.files)
OWN_FILES = ("config.yaml", "ds_config.json", "metrics.jsonl", "summary.json", "report.html", "profile.json")
FINISHED = ("completed", "early_stopped")


class OutputFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.metrics = self.path / "metrics.jsonl"
        self.stop_file = self.path / STOP

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process dies, however it dies."""
        lock = FileLock(self.path / LOCK, timeout=1)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"Another run is writing to {self.path}. Stop it, or choose another --output-dir."
            ) from None
        except OSError as error:
            raise UsageError(f"Cannot use --output-dir {self.path}: {error.strerror}. Choose another.") from None
        try:
            yield
        finally:
            lock.release()

    def check_usable(self, config: Config) -> None:
        """Changes nothing: a run that fails to start must leave the folder as it was."""
        names = self._names_in_use()
        if names and not (config.run.resume or config.run.overwrite):
            raise UsageError(
                f"{self.path} is not empty. Add --resume to go on with its run, or --overwrite to replace it; "
                "or choose another --output-dir."
            )
        is_ours = MARKER in names or (config.run.resume and self.checkpoint_steps())
        if not is_ours and (foreign := sorted(names & {*OWN_FILES, *TASK_FILES, "model", "checkpoints"})):
            raise UsageError(
                f"{self.path} holds {abridge(foreign)}, which trainloop did not write and will not replace. "
                "Move them, or choose another --output-dir."
            )
        for name, start in config.settings_with("names_model").items():
            if start and Path(start).expanduser().resolve() in (self.model.resolve(), self.path.resolve()):
                raise UsageError(f"The result would replace {flag(name)} {start}. Choose another --output-dir.")

    def run_id(self) -> str | None:
        return self._read_json(self.path / MARKER).get("run_id")

    def summary(self) -> dict[str, Any]:
        return self._read_json(self.path / "summary.json")

    def start(self, config: Config, state: TrainState | None, run_id: str | None, files: dict[str, Any]) -> None:
        """Make the folder match the point that the run starts from: `state`, or the very beginning."""
        for path in [*self.path.glob(f"{ASIDE}*"), *self.checkpoints.glob(f"{ASIDE}*")]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        for name in ("summary.json", "ds_config.json", "report.html", "profile.json", self.stop_file.name):
            (self.path / name).unlink(missing_ok=True)
        for step in self.checkpoint_steps():
            if state is None:
                remove_folder(self.checkpoint(step))
            elif step > state.step:  # damaged, or it would have been chosen; kept for the user to look at
                damaged = self.checkpoints / f"damaged-step-{step:06d}"
                remove_folder(damaged)
                self.checkpoint(step).rename(damaged)
        if config.run.overwrite:  # a resume keeps them, even from step 0
            for name in TASK_FILES:
                (self.path / name).unlink(missing_ok=True)
        if state is None:
            for path in [*self._exported_files(), *self.path.glob("tensorboard/**/events.out.tfevents.*")]:
                path.unlink(missing_ok=True)
            for path in [*sorted(self.model.rglob("*/"), reverse=True), self.model]:
                with suppress(OSError):  # it holds the user's own files
                    path.rmdir()
        write_file(self.path / MARKER, json.dumps({"run_id": run_id}))
        events = [event for event in read_events(self.metrics) if state and _happened(event, state)]
        write_file(self.metrics, "".join(to_json(event) + "\n" for event in events))
        write_file(self.path / "config.yaml", yaml.safe_dump(config.repeatable_settings(), sort_keys=False))
        for name, content in files.items():
            write_file(self.path / name, to_json(content, indent=2) + "\n")

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_file(self.path / "summary.json", to_json(summary, indent=2) + "\n")

    def note_failure_to_start(self, message: str) -> None:
        """For launchers that hide the exit status. Only in an unused folder, which stays unused."""
        if not self._names_in_use():
            self.write_summary({"status": "failed", "started": False, "steps": 0, "error": message})

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

    def checkpoint_steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(match[1]) for match in found if match)

    def newest_whole_checkpoint(self) -> Manifest | None:
        """None only if no checkpoint was ever published."""
        faults = []
        for step in reversed(self.checkpoint_steps()):
            try:
                return verify_checkpoint(self.checkpoint(step))
            except Damaged as fault:
                faults.append(f"{self.checkpoint(step).name}: {fault}")
                logger.warning("The checkpoint %s is damaged: %s. Trying the one before.", self.checkpoint(step), fault)
        if faults:
            raise UsageError(
                f"Every checkpoint in {self.checkpoints} is damaged ({abridge(faults, separator='; ')}). "
                "Restore one from a backup, or start from step 0 with --overwrite instead of --resume."
            )
        return None

    def fault_in(self, step: int) -> str | None:
        try:
            verify_checkpoint(self.checkpoint(step))
        except Damaged as fault:
            return str(fault)
        return None

    def adopt_checkpoint(self, source: Path) -> None:
        """Copy in a checkpoint that was kept elsewhere."""
        with publishing(self.checkpoint(read_manifest(source)["state"]["step"])) as draft:
            shutil.copytree(source, draft, dirs_exist_ok=True)

    def prune(self, scores: dict[int, float], limit: int | None) -> None:
        steps = self.checkpoint_steps()
        timed = [step for step in steps if self._was_timed(step)] if limit is None else []
        for step in set(steps) - steps_to_keep(steps, timed, scores, limit):
            remove_folder(self.checkpoint(step))

    @contextmanager
    def exporting(self, record: dict[str, Any]) -> Iterator[Path]:
        """Yields the folder to write the model into. Files that the user put beside an earlier export stay."""
        with publishing(self.model) as draft:
            yield draft
            names = sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())
            write_file(draft / EXPORT_RECORD, to_json({"format_version": 1} | record | {"files": names}, indent=2))
            users_files = {path for path in self.model.rglob("*") if path.is_file()} - set(self._exported_files())
            for path in users_files:
                copy = draft / path.relative_to(self.model)
                if not copy.exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(path, copy)

    def _names_in_use(self) -> set[str]:
        """What a run that never started leaves behind does not count."""
        ignored = {LOCK, RAY_STORAGE, STOP}
        if self.summary().get("started") is False:
            ignored.add("summary.json")
        return {path.name for path in self.path.iterdir() if not path.name.startswith(ASIDE)} - ignored

    def _exported_files(self) -> list[Path]:
        listed = {*self._read_json(self.model / EXPORT_RECORD).get("files", []), EXPORT_RECORD}
        return [path for path in self.model.rglob("*") if path.relative_to(self.model).as_posix() in listed]

    def _was_timed(self, step: int) -> bool:
        try:
            return read_manifest(self.checkpoint(step))["timed"]
        except Damaged:
            return False

    @staticmethod
    def _read_json(path: Path) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            if isinstance(content := json.loads(path.read_bytes()), dict):
                return content
        return {}


def _happened(event: dict[str, Any], state: TrainState) -> bool:
    """Whether the resumed run will not write this event again."""
    if event["step"] != state.step:
        return event["step"] < state.step
    return state.settled or event["event"] == "step"
