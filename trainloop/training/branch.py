"""--start-from: a new run that begins at another's checkpoint. It only reads the parent's folder."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainloop.checkpoint.folder import happened
from trainloop.checkpoint.format import Damaged, Manifest, verify_checkpoint
from trainloop.checkpoint.state import TrainState
from trainloop.config.config import Config
from trainloop.config.files import refuse_if_no_checkpoint
from trainloop.config.migrations import with_implied_settings
from trainloop.config.setting import flag
from trainloop.config.tasks import SETTINGS
from trainloop.data.dataset import Data
from trainloop.errors import UsageError
from trainloop.monitor.metrics import Event, read_events

logger = logging.getLogger(__name__)

# They say what the stored tensors mean.
_FIXED = ("optimizer", "lora", "lora_config", "unfreeze", "load_in_4bit", "quantize_experts")
_FIXED_IDENTITY = ("base_model", "added_tokens", "encoder")


class Parent:
    def __init__(self, config: Config) -> None:
        self.checkpoint = Path(str(config.run.start_from)).expanduser().absolute()
        self.folder = self.checkpoint.parent.parent
        refuse_if_no_checkpoint(self.checkpoint)
        try:
            self.manifest: Manifest = verify_checkpoint(self.checkpoint)
        except Damaged as fault:
            raise UsageError(f"--start-from {self.checkpoint} is damaged: {fault}. Choose another.") from None
        if self.manifest["settings"].get("private"):
            raise UsageError("A branch of a --private run would spend its budget unrecorded. Use --resume.")
        self.settings_to_keep = dict(self.manifest["settings"])
        if config.explicit & {"batch_size_per_device", "grad_accum"}:  # unlike on a resume, these set the batch anew
            del self.settings_to_keep["global_batch_size"]

    def first_state(self, config: Config, data: Data, total_steps: int) -> TrainState:
        """Its evaluations stay behind, since their checkpoints do."""
        state = TrainState(**self.manifest["state"])
        if config.run.as_test:
            raise UsageError("--as-test runs only a first update, which a branch is past. Use --max-steps instead.")
        if total_steps <= state.step:
            raise UsageError(f"The checkpoint is at update {state.step} of {total_steps}. Raise --max-steps.")
        saved = with_implied_settings(self.manifest["settings"], config.data)
        for name, value in json.loads(json.dumps(config.run_shaping_settings())).items():
            if (before := saved.get(name, SETTINGS[name].default)) == value:
                continue
            if name in _FIXED:
                raise UsageError(
                    f"{flag(name)} was {before} and is now {value}. A branch keeps what trains, and the optimiser. "
                    "To start anew from these weights, use --init-adapter or `trainloop merge`."
                )
            logger.info("The branch changes %s from %s to %s.", flag(name), before, value)
        has_other_rows = self.manifest["data"].get("training_data") != data.fingerprints()["training_data"]
        if has_other_rows or saved.get("global_batch_size") != config.batch.global_batch_size:
            logger.warning("With other rows or another batch size, the branch may repeat rows or miss some.")
        position = {} if has_other_rows else state.position
        return replace(state, position=position, evaluations=[], dropped_since_best=0, rescored={}, tracker_runs={})

    def check_identity(self, identity: dict[str, Any]) -> None:
        for name in _FIXED_IDENTITY:
            if self.manifest["identity"].get(name, identity.get(name)) != identity.get(name):
                raise UsageError(f"The {name.replace('_', ' ')} is not the checkpoint's. A branch must keep it.")
        for name, value in identity.items():
            if (before := self.manifest["identity"].get(name, value)) != value:
                logger.info("The branch changes the %s from %s to %s.", name.replace("_", " "), before, value)

    def events(self, state: TrainState) -> list[Event]:
        return [event for event in read_events(self.folder / "metrics.jsonl") if happened(event, state)]
