"""What follows the loop: the export and the summary."""

import json
import logging
import math
import shlex
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch

from trainloop.checkpoint.folder import FINISHED
from trainloop.config.config import Config
from trainloop.config.files import HELD_OUT
from trainloop.config.objects import GIVEN_FUNCTION
from trainloop.config.setting import flag, is_code, names_in
from trainloop.config.stored import BASE, SCORING_SETTINGS
from trainloop.config.tasks import TASKS
from trainloop.config.tasks.grpo import JudgeSettings
from trainloop.data.dataset import Data
from trainloop.errors import TrainingError
from trainloop.exports.card import export_record
from trainloop.models.lora.guard import get_number_of_params
from trainloop.models.memory.allocator import release_memory
from trainloop.monitor.progress import log_summary
from trainloop.monitor.timers import peak_memory
from trainloop.training.checkpointer import card_sections
from trainloop.training.loop import Trainer
from trainloop.training.outputs import Outputs

logger = logging.getLogger(__name__)


@runtime_checkable
class ExplainsItsExport(Protocol):
    def how_to_load(self, folder: Path) -> str: ...


def finish(trainer: Trainer, data: Data, status: str, outputs: Outputs | None, loop_seconds: float) -> dict[str, Any]:
    """Returns the content of summary.json, on every rank. Only rank 0 has `outputs`."""
    world, task = trainer.engine.world, trainer.task
    exported_step, forgetting = None, {}
    if status in FINISHED:
        exported_step = _step_to_export(trainer)
        forgetting = trainer.forgetting.results(trainer.state, exported_step)
        _export(trainer, data, exported_step, forgetting)
    summary = summarise(trainer, status, exported_step) | {"exported_step": exported_step} | forgetting
    if task.records_measurements():
        summary["loop_time"] = loop_seconds
        summary["peak_memory_bytes"] = world.max(peak_memory(world.device))
    if world.is_main and exported_step is not None:
        weight_files = trainer.checkpointer.folder.model.rglob("*.safetensors")
        summary["export_bytes"] = sum(file.stat().st_size for file in weight_files)
    summary = world.on_main(lambda: outputs.finish(summary) if outputs else {})

    log_summary(summary, card_sections(task))
    folder = Path(trainer.config.run.output_dir).expanduser()  # as the user wrote it
    if status in FINISHED:
        guide = task if isinstance(task, ExplainsItsExport) else task.trained_model()
        logger.info("%s", guide.how_to_load(folder / "model"))
        logger.info("The report is in %s.", folder / "report.html")
        logger.info("Next: %s", shlex.join(next_command(trainer.config, folder)))
    elif status == "interrupted":
        logger.info("The report is in %s.", folder / "report.html")
        logger.info("To go on from step %d, run the same command with --resume (and no --overwrite).", summary["steps"])
    return summary


def next_command(config: Config, folder: Path) -> list[str]:
    """`compare`, unless the run has left no test rows and its model can be asked instead."""
    has_test_files = config.data.test_path and config.objects.test_data is None
    has_test_rows = has_test_files or (config.data.test_size and (folder / HELD_OUT).is_file())
    answers_prompts = "metrics" in names_in(*config.spec.groups)
    if answers_prompts and not has_test_rows:
        return ["trainloop", "generate", str(folder)]

    words = ["trainloop", "compare", f"./{BASE}" if str(folder) == BASE else str(folder)]
    if not has_test_rows:
        words += ["--test-path", "FILE"]
    # An export never brings code along, so the command has to name it again.
    if config.model.task not in TASKS:
        words += ["--task", config.model.task]
    for name, values in config.settings_with("names_code").items():
        if name in SCORING_SETTINGS and any(map(is_code, values or [])):
            words += [flag(name), *(value.replace(GIVEN_FUNCTION, "FILE.py") for value in values)]
    for name in config.changed(name for name in names_in(JudgeSettings) if name not in config.spec.ignores(config)):
        value = config.settings()[name]
        words += [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


def summarise(trainer: Trainer, status: str, exported_step: int | None = None) -> dict[str, Any]:
    """With the metrics of the export, or else the last ones. It needs no other rank, so it serves after a failure."""
    state, task = trainer.state, trainer.task
    evaluation = {}
    if state.evaluations:
        evaluation = dict(state.evaluation_at(exported_step or state.step) or state.evaluations[-1])
        evaluation["eval_step"] = evaluation.pop("step")
    return {
        "status": status,
        "steps": state.step,
        "world_size": trainer.engine.world.size,
        "backend": trainer.engine.name,
        "threads": torch.get_num_threads(),
        "trainable_parameters": get_number_of_params(task),
        "expected_lora_parameters": None,
        "skipped_updates": state.skipped_updates,
        "token_budget": trainer.batcher.budget.tokens if task.records_measurements() else None,
        "headline": trainer.stopping.ranking.metric,
        **evaluation,
        **task.facts(),
        **trainer.log.recorder.summary(),
    }


def _step_to_export(trainer: Trainer) -> int:
    state, checkpointer = trainer.state, trainer.checkpointer
    step = state.step
    if trainer.config.run.export_best:
        step = trainer.stopping.best_step() or state.step
    if step != state.step:
        if fault := trainer.engine.world.on_main(lambda: checkpointer.folder.checkpoints.fault_in(step)):
            raise TrainingError(
                f"The best checkpoint, of step {step}, cannot be exported: {fault}. "
                "Run again with --resume and without --export-best."
            )
        logger.info("Exporting step %d, which evaluated best.", step)
    return step


def _export(trainer: Trainer, data: Data, step: int, forgetting: dict[str, Any]) -> None:
    release_memory()
    state, task, checkpointer = trainer.state, trainer.task, trainer.checkpointer
    if math.isnan(state.evaluation_at(step).get("eval_loss", 0)):
        logger.warning("The exported model's test loss is not a number. Its weights may have diverged; lower --lr.")
    record = export_record(trainer.config, data, step, state.evaluation_at(step)) | task.facts() | forgetting
    record["stages"] = checkpointer.description["stages"]
    if not task.records_measurements():
        record |= {"test_data": [], "results": {}}
    checkpointer.export(record, from_step=step if step != state.step else None)
