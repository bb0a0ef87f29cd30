"""Scores one model on test rows, encoded as its training rows were. For `evaluate` and `compare`."""

from dataclasses import replace
from typing import Any

from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict
from trainloop.config.groups import ENCODING_SETTINGS, HardwareSettings
from trainloop.config.resolve import Surroundings, resolve
from trainloop.config.setting import names_in
from trainloop.config.stored import run_settings
from trainloop.config.tasks import TASKS, spec_of
from trainloop.data.dataset import Data, Examples, load_part, name_test_sets
from trainloop.data.held_out import HELD_OUT
from trainloop.errors import UsageError
from trainloop.export.exported import Export
from trainloop.monitor.progress import configure_logging
from trainloop.monitor.timers import PhaseTimer
from trainloop.parallel.devices import check_precision, fastest_precision
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.world import World, join_world
from trainloop.tasks.find import refuse_idle_metrics
from trainloop.tasks.user_code import find_task
from trainloop.training import evaluation
from trainloop.training.comparison import Scored
from trainloop.training.inference import Inference
from trainloop.training.micro_batches import MicroBatcher


def join_ranks(given: dict[str, Any]) -> World:
    """Each rank holds a whole model, and scores a share of the rows."""
    hardware = {name: given[name] for name in ("sequence_parallel", "collective_timeout") if name in given}
    world = join_world(HardwareSettings(**hardware), needs_group=False)
    configure_logging(world.is_main)
    return world


def own_test_rows(export: Export) -> dict[str, Any]:
    """The settings with which its run was evaluated."""
    folder = export.run_folder
    settings = run_settings(folder) if folder else {}
    names = ["max_test_rows", "max_new_tokens"] if settings.get("metrics") else ["max_test_rows"]
    if folder and settings.get("test_size") and (folder / HELD_OUT).is_file():
        return {name: settings.get(name) for name in names} | {"test_path": [str(folder / HELD_OUT)]}
    if settings.get("test_path") and not settings["test_path"][0].startswith("<"):  # or they were a Python object
        return {name: settings.get(name) for name in (*names, "test_path", "sheet", "encoding", "skip_bad_rows")}
    raise UsageError(f"{export.name} has no test rows of its own. Give the rows to score with --test-path.")


def config_to_score(export: Export, given: dict[str, Any], model: Export | None = None) -> Config:
    """What is not `given` comes from the run that wrote the export. `model` is scored in its place."""
    model = model or export
    task_name = given.get("task") or export.settings.get("task") or "lm"
    if task_name not in TASKS and not given.get("task"):  # a downloaded model must not choose the code that runs
        raise UsageError(f"This model was trained with a task of its own, {task_name}. Name it with --task.")
    spec = spec_of(task_name)
    inherited = [*ENCODING_SETTINGS, "mx"]
    if model.adapter:
        inherited.append("load_in_4bit")
    if task_name == export.settings.get("task"):
        inherited += names_in(*(group for group in spec.groups if group not in spec.training_only))
    task_class = find_task(spec.class_path or task_name)
    to_load = task_class.settings_to_evaluate(export) | task_class.settings_to_evaluate(model)
    fallback = {name: export.settings.get(name) for name in inherited if name not in (*spec.refuses, *to_load)}
    fallback |= {"train_path": given["test_path"], "output_dir": "unused"}
    return config_from_dict(to_load | given | {"task": task_name}, fallback)


def score(config: Config, world: World, required_metrics: list[str] | None) -> Scored:
    """A metric that is not required is left out if no row has an answer of its kind."""
    config = resolve(config, Surroundings(world.size, fastest_precision(world.device)))
    check_precision(config.hardware.mx, world.device)

    task = find_task(config.spec.class_path or config.model.task)(config)
    key = task.encoding_key()
    parts = [load_part(spec, "test", config, task.encode, key, task.columns) for spec in config.data.test_path or []]
    data = Data(Examples(parts), name_test_sets(parts))
    task.prepare_tests(data.tests)
    refuse_idle_metrics(task, required_metrics)

    engine = Engine(config, world, total_steps=1, hidden_size=task.hidden_size)
    with engine.session():
        budget = task.load(engine.setup, data)
        engine.prepare(task)
        engine.tune_process(budget.is_tight)
        batcher = MicroBatcher(config, task, engine, budget, data.train)
        inference = Inference(task, engine, batcher, PhaseTimer(world.device))
        result = evaluation.evaluate(task, data.tests, inference, with_losses=True)
    # The counting is done, and its functions may hold on to the model.
    return Scored(result, [replace(metric, count=lambda answer: None) for metric in task.row_metrics], data.tests)
