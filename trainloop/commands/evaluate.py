"""`trainloop evaluate`."""

from collections.abc import Sequence

from trainloop.errors import UsageError
from trainloop.flags import config_from_dict, settings_parser
from trainloop.settings import ENCODING_SETTINGS
from trainloop.task_settings import TASK_GROUPS, TASKS, PrivacySettings, names_in


def main(argv: Sequence[str]) -> int:
    parser = settings_parser("trainloop evaluate", "Score a model on --test-path, encoded as its training rows were.")
    parser.add_argument("model", metavar="MODEL", help="A run's output folder, an adapter, or any model.")
    given = parser.parse(argv)
    if not given.get("test_path"):
        raise UsageError("Give the rows to score with --test-path.")
    from trainloop.backends.base import Backend, resolve_precision
    from trainloop.backends.ranks import join_ranks
    from trainloop.checkpoints.exported import Export
    from trainloop.data.dataset import Data, Examples, load_part, name_test_sets
    from trainloop.evaluation import evaluate
    from trainloop.monitor.metrics import to_json
    from trainloop.monitor.progress import configure_logging
    from trainloop.tasks import find_task
    from trainloop.update import Executor

    export = Export(given.pop("model"), given.pop("model_name", None), given.get("trust_remote_code", False))
    # The privacy settings are left out: they only concern training.
    own = names_in(*(group for group in TASK_GROUPS if group is not PrivacySettings))
    task_name = given.get("task") or export.settings.get("task", "lm")
    if task_name not in TASKS and not given.get("task"):  # a downloaded model must not choose the code that runs
        raise UsageError(f"This model was trained with a task of its own, {task_name}. Name it with --task.")
    same_task = task_name == export.settings.get("task")
    names = [*ENCODING_SETTINGS, "mx", *["load_in_4bit"] * bool(export.adapter), *own * same_task]
    names = [name for name in names if task_name not in TASKS or name not in TASKS[task_name].unused]
    task_class = find_task(task_name)
    loading = task_class.settings_to_evaluate(export)
    fallback = {name: export.settings.get(name) for name in names} | {"train_path": given["test_path"]}
    config = config_from_dict(loading | given | {"task": task_name}, fallback=fallback | {"output_dir": "unused"})
    ranks = join_ranks(config.collective_timeout, needs_group=False)
    configure_logging(ranks.is_main)
    config.mx = resolve_precision(config.mx, ranks.device)

    task = task_class(config)
    parts = [
        load_part(spec, "test", config, task.encode, task.encoding_key(), task.columns)
        for spec in config.test_path or []
    ]
    data = Data(Examples(parts), name_test_sets(parts))
    backend = Backend(config, ranks, 1, task.hidden_size)
    with backend.session():
        budget = task.load(backend.placement, data)
        backend.prepare(task)
        backend.tune_process()
        result = evaluate(Executor(config, task, backend, budget, data), data.tests, lambda: None)
    if ranks.is_main:
        print(to_json(result.metrics | ({"generations": result.generations} if result.generations else {}), indent=2))
    return 0
