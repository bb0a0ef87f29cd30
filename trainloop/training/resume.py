"""The checkpoint that a run goes on from, and whether its plan allows that.

On --resume it is the run's own, and nothing may have changed. Under --start-from it is a parent's, and much may.
"""

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from trainloop.checkpoint.folder import happened
from trainloop.checkpoint.format import Damaged, Manifest, TrainState, verify_checkpoint
from trainloop.config.config import Config
from trainloop.config.files import refuse_if_no_checkpoint
from trainloop.config.migrations import dropped_behaviour, with_implied_settings
from trainloop.config.setting import flag
from trainloop.config.tasks import SETTINGS
from trainloop.errors import UsageError
from trainloop.monitor.events import Event, read_events

logger = logging.getLogger(__name__)

# They say what the stored tensors mean, so not even a branch changes them.
_FIXED = ("optimizer", "lora", "lora_config", "unfreeze", "load_in_4bit", "quantize_experts")
_FIXED_IDENTITY = ("base_model", "added_tokens", "encoder")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    is_parent = False

    def settings_to_keep(self, given: Config) -> dict[str, Any]:
        return self.manifest["settings"]

    def first_state(self, config: Config, plan: dict[str, Any]) -> TrainState:
        """Compares the stored plan with this one, which is in the same form."""
        changes = dropped_behaviour(with_implied_settings(self.manifest["settings"]), config.settings())
        for name, (before, now) in self._changed_settings(config).items():
            if name == "task_options" and before and now:  # a task's own flags
                keys = [key for key in before | now if before.get(key) != now.get(key)]
                changes += [f"{flag(key)} was {before.get(key)} and is now {now.get(key)}" for key in keys]
            else:
                changes.append(f"{flag(name)} was {before} and is now {now}")
        for name, fingerprint in plan["data"].items():
            if self.manifest["data"].get(name) != fingerprint:
                changes.append(f"the {_in_words(name)} changed: {self._causes_of_other_tokens(plan)}")
        steps_before, steps = self.manifest["total_steps"], plan["total_steps"]
        if steps < steps_before:
            changes.append(f"the run was {steps_before} updates long and is now {steps}")
        _refuse(changes, config)
        if steps > steps_before:
            logger.info("The run grows from %d to %d updates, on the longer schedule.", steps_before, steps)
        return TrainState.from_json(self.manifest["state"])

    def check_identity(self, config: Config, identity: dict[str, Any]) -> None:
        """That holds what only the loaded weights can tell."""
        saved, changed = self.manifest["identity"], set(self._changed_identity(identity))
        # A user's task is recognised by its name or by its source code.
        has_same_code = identity.get("task_code") is not None and identity["task_code"] == saved.get("task_code")
        if has_same_code or identity.get("task") == saved.get("task_class"):
            changed.discard("task")
        changed.discard("task_code")
        _refuse([f"the {_in_words(name)} changed" for name in sorted(changed)], config)

    def inherited_events(self, state: TrainState) -> list[Event]:
        return []

    def _changed_settings(self, config: Config) -> dict[str, tuple[Any, Any]]:
        saved, changed = with_implied_settings(self.manifest["settings"], config.data), {}
        for name, now in json.loads(json.dumps(config.run_shaping_settings())).items():
            before = saved.get(name, SETTINGS[name].default)  # a checkpoint may be older than the setting
            if before != now:
                changed[name] = before, now
        return changed

    def _changed_identity(self, identity: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        saved = self.manifest["identity"]
        return {name: (saved[name], now) for name, now in identity.items() if saved.get(name, now) != now}

    def _causes_of_other_tokens(self, plan: dict[str, Any]) -> str:
        causes = "its rows or their images, or how they are tokenised (columns, --ctx-len, tokens, template)"
        if plan["settings"]["chat_date"] != self.manifest["settings"].get("chat_date"):
            causes += "; the chat template prints the date, so try the day that the run began as --chat-date"
        if self.manifest.get("encoding_version", 1) < plan["encoding_version"]:
            causes += "; also, this trainloop corrects how an earlier version tokenised some rows (see docs/data.md)"
        return causes


class Parent(Checkpoint):
    """Of a branch that has no checkpoint of its own yet. Its folder is only read."""

    is_parent = True

    @classmethod
    def of(cls, config: Config) -> Self:
        folder = Path(str(config.run.start_from)).expanduser().absolute()
        refuse_if_no_checkpoint(folder)
        try:
            manifest = verify_checkpoint(folder)
        except Damaged as fault:
            raise UsageError(f"--start-from {folder} is damaged: {fault}. Choose another.") from None
        if manifest["settings"].get("private"):
            raise UsageError("A branch of a --private run would spend its budget unrecorded. Use --resume.")
        return cls(folder, manifest)

    def settings_to_keep(self, given: Config) -> dict[str, Any]:
        settings = dict(self.manifest["settings"])
        if given.explicit & {"batch_size_per_device", "grad_accum"}:  # unlike on a resume, these set the batch anew
            del settings["global_batch_size"]
        return settings

    def first_state(self, config: Config, plan: dict[str, Any]) -> TrainState:
        """Its evaluations stay behind, since their checkpoints do."""
        state = TrainState.from_json(self.manifest["state"])
        if config.run.as_test:
            raise UsageError("--as-test runs only a first update, which a branch is past. Use --max-steps instead.")
        if plan["total_steps"] <= state.step:
            raise UsageError(f"The checkpoint is at update {state.step} of {plan['total_steps']}. Raise --max-steps.")
        changed = self._changed_settings(config)
        for name, (before, now) in changed.items():
            if name in _FIXED:
                raise UsageError(
                    f"{flag(name)} was {before} and is now {now}. A branch keeps what trains, and the optimiser. "
                    "To start anew from these weights, use --init-adapter or `trainloop merge`."
                )
            logger.info("The branch changes %s from %s to %s.", flag(name), before, now)
        has_other_rows = self.manifest["data"].get("training_data") != plan["data"]["training_data"]
        if has_other_rows or "global_batch_size" in changed:
            logger.warning("With other rows or another batch size, the branch may repeat rows or miss some.")
        position = {} if has_other_rows else state.position
        return replace(state, position=position, evaluations=[], dropped_since_best=0, rescored={}, tracker_runs={})

    def check_identity(self, config: Config, identity: dict[str, Any]) -> None:
        for name, (before, now) in self._changed_identity(identity).items():
            if name in _FIXED_IDENTITY:
                raise UsageError(f"The {_in_words(name)} is not the checkpoint's. A branch must keep it.")
            logger.info("The branch changes the %s from %s to %s.", _in_words(name), before, now)

    def inherited_events(self, state: TrainState) -> list[Event]:
        events = read_events(self.folder.parent.parent / "metrics.jsonl")
        return [event for event in events if happened(event, state)]


def _in_words(key: str) -> str:
    return key.replace("_", " ").removeprefix("the ")


def _refuse(changes: list[str], config: Config) -> None:
    if changes and not config.run.allow_changes:
        listing = "".join(f"\n  {change}" for change in changes)
        raise UsageError(
            f"This is not the run that was saved:{listing}\nUndo that, or add --allow-changes to go on anyway."
        )
    for change in changes:
        logger.warning("Resuming although %s.", change)
