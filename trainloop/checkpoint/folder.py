"""A run's output folder: whether it may be used, and what a start changes in it."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trainloop.checkpoint.atomic import explaining_write_errors, move_to_free_name, tidy, write_file
from trainloop.checkpoint.checkpoints import Checkpoints
from trainloop.checkpoint.exports import ExportFolder
from trainloop.checkpoint.format import TrainState
from trainloop.checkpoint.owned import LOCK, OwnedFolder, Written, read_or_empty
from trainloop.config.config import Config
from trainloop.config.files import (
    ALWAYS_WRITTEN,
    HELD_OUT,
    MARKER,
    START_PATHS,
    TASK_FILES,
    TRAINING_INPUTS,
    split_name,
)
from trainloop.config.migrations import files_of_earlier_run
from trainloop.config.setting import flag
from trainloop.config.tasks.grpo import ROLLOUTS
from trainloop.errors import UsageError
from trainloop.models.integrity import EXPORT_RECORD, read_record
from trainloop.monitor import rollouts
from trainloop.monitor.events import read_events, to_json, warn_of_missing_steps

logger = logging.getLogger(__name__)

RAY_STORAGE, STOP, LR_SEARCH = ".ray", "STOP", ".lr-search"
FINISHED = ("completed", "early_stopped")


class OutputFolder(OwnedFolder):
    record_name = MARKER

    def __init__(self, path: str | Path) -> None:
        super().__init__(Path(path).expanduser().absolute())  # the user's code may change the working directory
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.model = self.path / "model"
        self.metrics = self.path / "metrics.jsonl"
        self.rollouts = self.path / ROLLOUTS
        self.stop_file = self.path / STOP
        self.lr_trials = self.path / LR_SEARCH / "trials"  # they last until a run has taken the folder over

    def written(self) -> Written:
        if not (self.path / MARKER).exists():
            return {}
        written = super().written() or files_of_earlier_run(self.record(), self.tensorboard_files())
        return dict.fromkeys(ALWAYS_WRITTEN) | written

    def tensorboard_files(self) -> set[str]:
        files = self.path.glob("tensorboard/**/events.out.tfevents.*")
        return {file.relative_to(self.path).as_posix() for file in files}

    def names_in_use(self) -> set[str]:
        """What a run that never started leaves behind does not count."""
        ignored = {RAY_STORAGE, LR_SEARCH, STOP}
        if self.summary().get("started") is False:
            ignored.add("summary.json")
        return super().names_in_use() - ignored

    def check_usable(self, config: Config) -> None:
        """It only undoes what a crash has interrupted: a run that fails to start must leave the folder as it was."""
        self.refuse_links([*ALWAYS_WRITTEN, MARKER, STOP, LR_SEARCH, *config.spec.files])
        names = self.names_in_use()
        if names and not (config.run.resume or config.run.overwrite):
            raise UsageError(
                f"{self.path} is not empty. Add --resume to go on with its run, or --overwrite to replace it; "
                "or choose another --output-dir."
            )
        if not (config.run.resume and self.checkpoints.steps()):
            self.refuse_to_replace(names.intersection(ALWAYS_WRITTEN))
        for name, start in config.settings_with("names_model").items():
            if start:
                self.refuse_as_input(flag(name), start, self.model.name)
        with explaining_write_errors(self.path, then="run again"):
            tidy(self.path)
            tidy(self.checkpoints.path)

    def run_id(self) -> str | None:
        return self.record().get("run_id")

    def summary(self) -> dict[str, Any]:
        return read_or_empty(self.path / "summary.json")

    def finished_step(self, has_checkpoint: bool) -> int | None:
        """The last step of the folder's run, if that has finished and its export is whole."""
        if not (self.model / EXPORT_RECORD).exists() and has_checkpoint:
            return None
        if fault := ExportFolder(self.model).fault():
            if not has_checkpoint:
                raise UsageError(f"{fault} This folder has no checkpoint, so only --overwrite can train it anew.")
            logger.warning("%s", fault)
            return None
        record, summary = read_record(self.model), self.summary()
        if self.model.exists() and summary.get("status") in FINISHED and isinstance(summary.get("steps"), int):
            warn_of_missing_steps(self.metrics, read_events(self.metrics), summary["steps"])
            return summary["steps"]
        if has_checkpoint or not isinstance(record.get("step"), int):
            return None
        # Only a finished run exports, and nothing else is left of this one.
        logger.warning("%s has lost its summary.json. A shorter one is made from the export's record.", self.path)
        steps = {"status": "completed", "steps": record["step"], "exported_step": record["step"]}
        self.write_summary(steps | record.get("results", {}))
        return record["step"]

    def start(
        self,
        config: Config,
        state: TrainState | None,
        run_id: str | None,
        files: dict[str, bytes],
        inherited: Sequence[dict[str, Any]] = (),
    ) -> None:
        """Make the folder match the point that the run starts from: `state`, or the beginning, with `inherited` events.

        A crash may follow any step of this, so the order is such that what is left still resumes as one run.
        """
        if state is not None:
            (self.path / MARKER).touch()  # checkpoints that were copied here come without one
        wanted: Written = dict.fromkeys([*files, *config.optional_outputs()])
        if HELD_OUT in files:
            wanted[HELD_OUT] = hashlib.sha256(files[HELD_OUT]).hexdigest()
        has_stale_rows = HELD_OUT in self.written() and not _reads(config, self.path / HELD_OUT)
        self.refuse_links(wanted)
        self.refuse_to_replace(wanted.keys() - {HELD_OUT} if has_stale_rows else wanted)

        with explaining_write_errors(self.path, then="run again"):
            self.claim(dict.fromkeys(ALWAYS_WRITTEN))
            self.update_record({"run_id": run_id})
            if config.run.overwrite:
                ExportFolder(self.model).clear()
            stale = ["summary.json", "report.html", "ds_config.json", "profile.json", START_PATHS]
            if has_stale_rows:
                self._keep_edited_rows(files.get(HELD_OUT))
                stale.append(HELD_OUT)
            if state is None:
                stale += [TRAINING_INPUTS, *self.tensorboard_files()]
            self.remove(stale)
            self.stop_file.unlink(missing_ok=True)
            for step in self.checkpoints.steps():
                if state is None:
                    self.checkpoints.remove(step)
                elif step > state.step:  # or it would have been chosen
                    self.checkpoints.set_aside_as_damaged(step)
            self._remove_rollouts(after=state.step if state else 0)
            if config.run.overwrite:  # a resume keeps them, even from step 0
                self.remove(TASK_FILES)
            self.claim(wanted)

            events = [event for event in read_events(self.metrics) if state and happened(event, state)]
            warn_of_missing_steps(self.metrics, events, state.step if state else 0)
            write_file(self.metrics, "".join(to_json(event) + "\n" for event in [*inherited, *events]))
            write_file(self.path / "config.yaml", yaml.safe_dump(config.repeatable_settings(), sort_keys=False))
            for name, content in files.items():
                write_file(self.path / name, content)
            if self.lr_trials.is_dir() and not self.lr_trials.is_symlink():
                trials = move_to_free_name(self.lr_trials, "earlier-trials")
                remove_trials(trials, [path.name for path in trials.iterdir()])

    def clear(self) -> None:
        """Remove the run, and the folder too unless it holds something of the user's."""
        if HELD_OUT in self.written():
            self._keep_edited_rows(None)
        ExportFolder(self.model).clear()
        for step in self.checkpoints.steps():
            self.checkpoints.remove(step)
        self._remove_rollouts(after=0)
        self.remove(self.written())
        for name in (STOP, MARKER, LOCK):
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    def write_rollouts(self, step: int, episodes: list[rollouts.Rollout]) -> None:
        self.refuse_links([ROLLOUTS])
        with explaining_write_errors(self.rollouts):
            self.rollouts.mkdir(exist_ok=True)
        write_file(rollouts.file_of(self.rollouts, step), rollouts.compressed(episodes))

    def _remove_rollouts(self, after: int) -> None:
        """Those of the updates that are to be made again."""
        if not self.ours([ROLLOUTS]):
            return
        tidy(self.rollouts)
        for step, file in rollouts.files_by_step(self.rollouts).items():
            if step > after:
                file.unlink()

    def _keep_edited_rows(self, replacement: bytes | None) -> None:
        """Someone may have corrected them by hand."""
        file = self.path / HELD_OUT
        if file.is_file() and self.taken([HELD_OUT]) and file.read_bytes() != replacement:
            kept = move_to_free_name(file, f"edited-{HELD_OUT}")
            logger.warning("%s may have been edited, so it is kept as %s.", file, kept.name)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_file(self.path / "summary.json", to_json(summary, indent=2) + "\n")

    def note_failure_to_start(self, message: str) -> None:
        """For launchers that hide the exit status. Only in an unused folder, which stays unused."""
        if not self.names_in_use():
            self.write_summary({"status": "failed", "started": False, "steps": 0, "error": message})


def remove_trials(folder: Path, names: Iterable[str]) -> None:
    """The runs of these names, and their folder too unless it holds something of the user's."""
    for name in names:
        if (folder / name).is_dir() and not (folder / name).is_symlink():
            OutputFolder(folder / name).clear()
    try:
        folder.rmdir()
    except OSError:
        logger.warning("%s holds files that may be yours, so it is kept.", folder)


def _reads(config: Config, file: Path) -> bool:
    locations = [split_name(spec)[1] for spec in [*config.data.train_path, *(config.data.test_path or [])]]
    return any(Path(location).expanduser().resolve() == file.resolve() for location in locations)


def happened(event: dict[str, Any], state: TrainState) -> bool:
    """Whether the resumed run will not write this event again."""
    if event["step"] != state.step:
        return event["step"] < state.step
    return state.evaluation_done or event["event"] in ("step", "training_samples")
