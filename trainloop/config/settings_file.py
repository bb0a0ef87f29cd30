"""Reads the file of --config, and says what code it is about to run."""

import json
import os
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import yaml

from trainloop.config.setting import is_code
from trainloop.config.tasks import TASKS, settings_with
from trainloop.errors import UsageError

MAX_BYTES = 2**22
MAX_VALUES = 10**6  # YAML's aliases can make billions from a few lines
LAUNCHER_PID = "TRAINLOOP_LAUNCHER_PID"  # set in the ranks that trainloop itself has started


def read_settings_file(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read --config {path}: {getattr(error, 'strerror', error)}. Check the path.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"--config {path} is larger than the limit of 4 MiB. Give rows with --train-path instead.")
    try:
        settings = json.loads(content) if path.suffix == ".json" else yaml.safe_load(content)
    except Exception as error:  # YAML's tags and dates fail in ways of their own
        raise UsageError(f"--config {path} is not valid YAML or JSON: {error}") from None
    if not isinstance(settings, dict):
        raise UsageError(f"--config {path} must map names to values, as in `lr: 1e-4`.")
    _check_size(settings, path)
    return settings


def _check_size(settings: dict[str, Any], path: Path) -> None:
    level: list[Any] = [settings]
    for _ in range(64):
        holders = [value for value in level if isinstance(value, dict | list | tuple)]
        if sum(map(len, holders)) > MAX_VALUES:
            break
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
        if not level:
            return
    raise UsageError(f"--config {path} is nested too deeply, or holds over {MAX_VALUES:,} values. Simplify it.")


@cache  # both the parser and the config may ask
def announce_task(path: Path, task: str) -> None:
    if task not in TASKS:
        announce(f"the config {path} asks to run the code in {_file_of(task.rpartition(':')[0])}")


def announce_code(path: Path, from_file: dict[str, Any], model_name: str) -> None:
    """`from_file` are the settings that only the file asks for."""
    for value in [value for name in settings_with("names_code") for value in from_file.get(name) or []]:
        if is_code(value):
            announce(f"the config {path} asks to run the code in {_file_of(value.rpartition(':')[0])}")
    if from_file.get("trust_remote_code"):
        announce(f"the config {path} sets trust_remote_code, to run the code that comes with {model_name}")


def announce(text: str) -> None:
    """Once for all ranks. It is printed, because no log is set up yet."""
    if LAUNCHER_PID not in os.environ and os.environ.get("RANK", "0") == "0":
        print(f"trainloop: {text}.", file=sys.stderr, flush=True)


def _file_of(location: str) -> str:
    """Found without importing anything."""
    if location.endswith(".py"):
        return str(Path(location).absolute())
    folders, origin = [*sys.path, str(Path.cwd())], None
    for name in location.split("."):
        spec = PathFinder.find_spec(name, folders)
        if spec is None:
            return f"the module {location}"
        folders, origin = list(spec.submodule_search_locations or []), spec.origin
    return origin or f"the module {location}"
