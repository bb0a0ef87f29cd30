"""Scores a trial's weights in a task that is built from the settings that all trials share."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from trainloop.checkpoint.format import read_manifest
from trainloop.checkpoint.state import Ranking
from trainloop.checkpoint.tensors import open_for, trained_parameters
from trainloop.config.config import Config
from trainloop.config.flags import not_overruled
from trainloop.config.groups import ModelSettings
from trainloop.config.resolve import Surroundings
from trainloop.config.setting import names_in
from trainloop.config.tasks import settings_with, spec_of
from trainloop.config.tasks.shared import ReferenceSettings
from trainloop.data.dataset import Data, Examples
from trainloop.evaluation.scoring import loaded
from trainloop.export.history import history_of
from trainloop.parallel.devices import fastest_precision
from trainloop.parallel.world import join_world
from trainloop.sweep.outline import TestRows
from trainloop.tasks.find import find_grader
from trainloop.training.evaluation import Evaluation, Evaluator
from trainloop.training.plan import make_plan

# Besides those that define the score. A user's task may weigh its loss by its options.
_ALWAYS_SHARED = ("task_options", "router_aux_loss_coef", "reference_has_adapter")


def scoring_settings(shared: dict[str, Any], varied: dict[str, Any]) -> dict[str, Any]:
    """Of the varied values it takes only those that say what the model is or how it is run, as lora_r and pooling."""
    spec = spec_of(shared.get("task", "lm"))
    of_the_model = set(names_in(ModelSettings, *spec.groups)) - set(names_in(*spec.training_only))
    of_the_model -= {*settings_with("defines_score"), *_ALWAYS_SHARED}
    own = {name: value for name, value in varied.items() if name in of_the_model}
    settings = not_overruled(shared, by=own) | own | {"num_samples": 0}
    if "init_adapter" in own and ReferenceSettings in spec.groups:  # or each trial's own start would be its reference
        reference = shared.get("reference_model") or shared.get("init_adapter")
        settings |= {"reference_model": reference, "reference_has_adapter": False}
    return settings


def evaluate_checkpoint(
    checkpoint: Path, config: Config, trained_on: Examples, rows: TestRows | None
) -> tuple[Ranking, Evaluator, Evaluation]:
    """`trained_on` are the trial's own rows, since those decide which tokens its adapter holds."""
    manifest = read_manifest(checkpoint)
    saved = manifest["settings"]
    config = config.replace(chat_date=saved["chat_date"], revision=saved["commits"].get(config.model.model_name))
    with closing(join_world(config.hardware, needs_group=False)) as world:
        # Unless the trials differ in their rows, each knows the history that led to the split, even without its parent.
        history = None if rows else history_of(str(checkpoint))
        plan = make_plan(config, Surroundings(fastest_precision=fastest_precision(world.device)), history=history)
        task, tests, grader = plan.task, plan.data.tests, plan.grader
        if rows:
            tests = {name: _only(tests[name], rows[name]) for name in rows}
            grader = find_grader(task, tests, config.settings()["metrics"])
        evaluator = Evaluator(task, tests, grader)
        with loaded(task, Data(trained_on, tests), world, plan.schedule.total_steps) as inference:
            task.restore_state(manifest["task"], steps_left=0)
            weights = open_for(task, checkpoint)
            for key, parameter in trained_parameters(task).items():
                inference.engine.write_span(parameter, "weight", weights.whole("weight", key))
            return plan.ranking, evaluator, evaluator.run(inference, with_losses=True)


def _only(examples: Examples, rows: list[int]) -> Examples:
    """In the order of `rows`, since --max-test-rows takes the first."""
    (part,) = examples.parts
    part.positions = part.positions[np.isin(part.column("row"), rows)]
    places = {row: place for place, row in enumerate(rows)}
    part.positions = part.positions[np.argsort([places[row] for row in part.column("row")], kind="stable")]
    return Examples([part])
