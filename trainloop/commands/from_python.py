"""What `check`, `evaluate`, `compare` and `export` share as Python functions: their arguments and their answers."""

from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from trainloop.config.config import Config
from trainloop.config.flags import not_overruled, plain
from trainloop.config.objects import take_objects
from trainloop.config.schema import typed
from trainloop.config.setting import is_code, names_in
from trainloop.config.tasks import SETTINGS, TASKS
from trainloop.config.tasks.grpo import JudgeSettings
from trainloop.errors import UsageError
from trainloop.parallel.environment import find_position

_OF_TEST_ROWS = ("test_path", "max_test_rows", "test_sample", "max_new_tokens", "skip_bad_rows")


class Findings(dict[str, Any]):
    """Data that prints as its command does, in a notebook too."""

    def __init__(self, values: Mapping[str, Any], text: str) -> None:
        super().__init__(values)
        self.text = text

    def __str__(self) -> str:
        return self.text

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(self.text)


@runtime_checkable
class Trained(Protocol):
    """A result of `train`. It still has the Python objects that its folder cannot hold."""

    given: Config


def arguments_of(run: str | PathLike[str], changes: dict[str, Any]) -> dict[str, Any]:
    """Those with which `train` would repeat a run, under these `changes`."""
    if not isinstance(run, Trained):
        path = Path(run).expanduser()
        return {"config": path / "config.yaml" if path.is_dir() else path} | changes
    _, changed = take_objects(changes)
    kept = not_overruled(run.given.explicit_settings(), by={name: changed[name] for name in changed.keys() & SETTINGS})
    return run.given.objects.put_back(kept) | changes


def flags_to_score(
    command: str, runs: Sequence[Any], baseline: Any, keywords: dict[str, Any], known: Collection[str]
) -> dict[str, Any]:
    """The keywords as the command's parser would give them, with what results of `train` add."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    for name in keywords:
        if name in ("model", "tokenizer", "train_data", "callbacks") or (name in SETTINGS and name not in known):
            raise UsageError(f"{name}= only matters in training, so `{command}` does not take it. Drop it.")
    configs = [run.given for run in runs if isinstance(run, Trained)]
    of_baseline = [baseline.given] if isinstance(baseline, Trained) else []
    tested = [config for config in configs + of_baseline if config.data.test_path or config.data.test_size]
    if configs:  # the last run's task scores all models
        keywords = _code_of(configs[-1], keywords, known) | keywords
    if tested and tested[0].objects.test_data is not None and not keywords.keys() & {"test_path", "test_data"}:
        keywords = _as_given(tested[0], _OF_TEST_ROWS) | keywords

    objects, settings = take_objects(keywords)
    settings = {name: plain(value) for name, value in settings.items()}
    settings |= typed({name: value for name, value in settings.items() if name in SETTINGS})
    if (settings.get("num_devices") or 1) > 1 and find_position() is None:
        raise UsageError(f"`{command}` starts no other processes. Use `trainloop {command}`, or torchrun.")
    return {name: value for name, value in objects.put_back(settings).items() if value is not None}


def _code_of(config: Config, keywords: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """A folder may be a stranger's, so it chooses no code. A result is the caller's own."""
    names = ["trust_remote_code", "cache_dir"]
    if keywords.get("task", config.model.task) == config.model.task:
        may_name_code = config.settings_with("names_code")
        names += [name for name, values in may_name_code.items() if any(map(is_code, values or []))]
        names += names_in(JudgeSettings)
        if config.model.task not in TASKS:
            names += ["task", "task_options"]
    return _as_given(config, [name for name in names if name in known])


def _as_given(config: Config, names: Collection[str]) -> dict[str, Any]:
    return config.objects.put_back({name: value for name, value in config.explicit_settings().items() if name in names})
