"""Files that settings name, the file of --config, and the names of what a run writes."""

import glob
import json
import os
import re
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import yaml

from trainloop.config.setting import is_code
from trainloop.config.tasks import TASKS, settings_with
from trainloop.errors import UsageError, refuse_lfs_pointers, suggest

_PACKAGE = Path(__file__).parent.parent
_NAMING_CODE = ("task", *settings_with("names_code"))  # as file.py:name

MAX_BYTES = 2**22
MAX_VALUES = 10**6  # YAML's aliases can make billions from a few lines
LAUNCHER_PID = "TRAINLOOP_LAUNCHER_PID"  # set in the ranks that trainloop itself has started

MARKER = ".trainloop"
HELD_OUT = "held_out.jsonl"
TRAINING_INPUTS = ".training_inputs"  # hashes of 8 bytes each
START_PATHS = "start_paths.json"  # where no config.yaml names the models that a run began with
PARENTS_CONFIG = "parent.yaml"  # in the folder of a sweep with --start-from
TASK_FILES = tuple(name for spec in TASKS.values() for name in spec.files)
ALWAYS_WRITTEN = ("config.yaml", "metrics.jsonl", "summary.json", "report.html", "model", "checkpoints")
# The marker lists those that are there.
SOMETIMES_WRITTEN = (
    *("ds_config.json", "profile.json", "tensorboard"),
    *(HELD_OUT, TRAINING_INPUTS, START_PATHS, *TASK_FILES),
)


def split_name(spec: str) -> tuple[str, str]:
    """A data set's name and location, from NAME=PATH or from the path alone."""
    named = re.fullmatch(r"([\w.-]+)=(.+)", spec)
    if named and not Path(spec).exists():
        return named[1], named[2]
    stem = Path(spec).name.partition(".")[0]
    name = re.sub(r"[^\w.-]+", "_", stem).strip("_")
    return name or "data", spec


def with_absolute_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Hub names and presets stay as they are."""
    models = settings_with("names_model")
    if not settings.get("judge_url"):  # a server knows its model by the very name
        models.append("judge")
    result = dict(settings)
    for name, value in settings.items():
        if name in (*models, *_NAMING_CODE, "chat_template", "start_from", "judge_prompt") or name.endswith(
            ("_path", "_config", "_dir", "_folder")
        ):
            result[name] = _absolute(name, value)
    return result


def _absolute(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_absolute(name, item) for item in value]
    if not isinstance(value, str):
        return value

    if name in _NAMING_CODE:
        location, _, _ = value.rpartition(":")
    elif name.endswith("_path"):
        _, location = split_name(value)
    else:
        location = value
    path = Path(location).expanduser()

    if name in _NAMING_CODE:
        is_local = path.is_file()
    else:
        is_local = name.endswith("_dir") or path.exists() or bool(glob.glob(str(path)))  # noqa: PTH207
    if not is_local:
        return value
    before, _, after = value.rpartition(location)
    return f"{before}{path.absolute()}{after}"


def find_preset(folder: str, name: str) -> Path:
    """The file called `name` or, failing that, the packaged preset of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    presets = {preset.stem: preset for preset in sorted((_PACKAGE / folder).glob("*.json"))}
    if path.stem in presets and path.parent in (Path(), Path(folder)):
        return presets[path.stem]
    raise UsageError(f"{name} is neither a file nor a preset.{suggest(name, presets)} Presets: {', '.join(presets)}.")


def find_lora_config(name: str | None) -> Path:
    return find_preset("lora_configs", name or str(Path("lora_configs", "lora.json")))


def is_default_lora(config: str | dict[str, Any] | None) -> bool:
    """Whether --lora-config leads to the packaged default, or to an unchanged copy of it."""
    if isinstance(config, dict):
        return False
    return read_json_object(find_lora_config(config)) == read_json_object(_PACKAGE / "lora_configs" / "lora.json")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointers(path)
        raise UsageError(f"{path} is not valid JSON: {error}. Correct the file.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold one JSON object, {{...}}.")
    return content


def refuse_if_no_checkpoint(folder: Path) -> None:
    if not (folder / "manifest.json").is_file():
        newest = max(folder.glob("checkpoints/step-*"), default="OUT/checkpoints/step-000100")
        raise UsageError(f"--start-from {folder} is no checkpoint. Give one, such as {newest}.")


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
    if from_file.get("judge_url"):
        announce_judge(path, from_file["judge_url"])
    if from_file.get("trust_remote_code"):
        announce(f"the config {path} sets trust_remote_code, to run the code that comes with {model_name}")


def announce_judge(path: Path, url: str) -> None:
    announce(f"the config {path} asks to send rows to the judge at {url}")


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


def is_written_by_a_run(file: Path) -> bool:
    """The user's own files in an output folder are not."""
    named_so = [path for path in (file, *file.parents) if path.name in (*ALWAYS_WRITTEN, *SOMETIMES_WRITTEN)]
    return any((path.parent / MARKER).is_file() for path in named_so)
