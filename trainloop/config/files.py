"""Settings that name files."""

import glob
import json
import re
from pathlib import Path
from typing import Any

from trainloop.config.tasks import settings_with
from trainloop.errors import UsageError, refuse_lfs_pointers, suggest

_PACKAGE = Path(__file__).parent.parent
_NAMING_CODE = ("task", *settings_with("names_code"))  # as file.py:name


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
    result = dict(settings)
    for name, value in settings.items():
        if name in (*models, *_NAMING_CODE, "chat_template", "start_from") or name.endswith(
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
