"""`trainloop evaluate`."""

from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from trainloop.config.config import Config
from trainloop.config.flags import config_from_dict
from trainloop.config.groups import ENCODING_SETTINGS
from trainloop.config.parser import settings_parser
from trainloop.config.resolve import Surroundings, resolve
from trainloop.config.setting import names_in
from trainloop.config.tasks import TASKS, spec_of
from trainloop.errors import UsageError

if TYPE_CHECKING:
    from trainloop.export.exported import Export


def main(argv: Sequence[str]) -> int:
    parser = settings_parser("trainloop evaluate", "Score a model on --test-path, encoded as its training rows were.")
    parser.add_argument("model", metavar="MODEL", help="A run's output folder, an adapter, or any model.")
    given = parser.parse(argv)
    if not given.get("test_path"):
        raise UsageError("Give the rows to score with --test-path.")
    from trainloop.data.dataset import Data, Examples, load_part, name_test_sets
    from trainloop.export.exported import Export
    from trainloop.monitor.metrics import to_json
    from trainloop.monitor.progress import configure_logging
    from trainloop.monitor.timers import PhaseTimer
    from trainloop.parallel.devices import check_precision, fastest_precision
    from trainloop.parallel.engines.base import Engine
    from trainloop.parallel.world import join_world
    from trainloop.tasks.find import find_task
    from trainloop.training.evaluation import evaluate
    from trainloop.training.inference import Inference
    from trainloop.training.micro_batches import MicroBatcher

    export = Export(given.pop("model"), given.pop("model_name", None), given.get("trust_remote_code", False))
    task_name = given.get("task") or export.settings.get("task") or "lm"
    if task_name not in TASKS and not given.get("task"):  # a downloaded model must not choose the code that runs
        raise UsageError(f"This model was trained with a task of its own, {task_name}. Name it with --task.")
    task_class = find_task(spec_of(task_name).class_path or task_name)
    config = _config(task_name, task_class.settings_to_evaluate(export) | given, export)

    world = join_world(config.hardware, needs_group=False)
    configure_logging(world.is_main)
    config = resolve(config, Surroundings(world.size, fastest_precision(world.device)))
    check_precision(config.hardware.mx, world.device)

    task = task_class(config)
    key = task.encoding_key()
    parts = [load_part(spec, "test", config, task.encode, key, task.columns) for spec in given["test_path"]]
    data = Data(Examples(parts), name_test_sets(parts))
    engine = Engine(config, world, total_steps=1, hidden_size=task.hidden_size)
    with closing(world), engine.session():
        budget = task.load(engine.setup, data)
        engine.prepare(task)
        engine.tune_process(budget.is_tight)
        batcher = MicroBatcher(config, task, engine, budget, data.train)
        result = evaluate(task, data.tests, Inference(task, engine, batcher, PhaseTimer(world.device)))

    if result.generations:
        result.metrics["generations"] = result.generations
    if world.is_main:
        print(to_json(result.metrics, indent=2))
    return 0


def _config(task_name: str, given: dict[str, Any], export: "Export") -> Config:
    """What is not given comes from the run that wrote the export."""
    spec = spec_of(task_name)
    inherited = [*ENCODING_SETTINGS, "mx"]
    if export.adapter:
        inherited.append("load_in_4bit")
    if task_name == export.settings.get("task"):
        inherited += names_in(*(group for group in spec.groups if group not in spec.training_only))
    fallback = {name: export.settings.get(name) for name in inherited if name not in spec.refuses}
    fallback |= {"train_path": given["test_path"], "output_dir": "unused"}
    return config_from_dict(given | {"task": task_name}, fallback)
