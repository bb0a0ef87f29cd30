"""Refuses settings that name a missing file, before a command has spent seconds on importing torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainloop.config.files import find_preset, split_name
from trainloop.config.objects import Objects
from trainloop.config.setting import flag, is_code
from trainloop.config.tasks import settings_with
from trainloop.errors import UsageError


def refuse_missing_files(settings: Mapping[str, Any], objects: Objects | None = None) -> None:
    """Whoever reads a file still reports what is wrong inside it."""
    given = {name: value for name, value in settings.items() if value}
    has_a_checkpoint = "resume" in given or "start_from" in given  # the adapter that it began as may be gone
    for name in ["model_name"] if has_a_checkpoint else settings_with("names_model"):
        refuse_missing_model(given.get(name, ""))
    for spec in [*given.get("train_path", []), *given.get("test_path", [])]:
        rows = (objects or Objects()).behind(spec)  # it refuses the <train_data> of a run whose rows are not at hand
        if rows is None:
            refuse_missing_rows(split_name(spec)[1])
    if "test_corpus_path" in given:
        refuse_missing_rows(given["test_corpus_path"])
    for name in ("lora_config", "ds_config"):
        if isinstance(given.get(name), str):
            find_preset(f"{name}s", given[name])

    files = [(name, file) for name, file in given.items() if name in ("special_token_path", "corpus_path")]
    if given.get("chat_template", "default") != "default":
        files.append(("chat_template", given["chat_template"]))
    code = [(name, value) for name in settings_with("names_code") for value in given.get(name, []) if is_code(value)]
    for name, value in [("task", given.get("task", "")), *code]:
        if (location := value.rpartition(":")[0]).endswith(".py"):
            files.append((name, location))
    for name, file in files:
        if not Path(file).expanduser().exists():
            raise UsageError(f"There is no file {file}. Check {flag(name)}.")


def refuse_missing_model(name: str) -> None:
    if name.startswith(("/", ".", "~")) and not Path(name).expanduser().exists():
        raise UsageError(f"{name} is neither a folder nor a hub name such as owner/model.")


def refuse_missing_rows(location: str) -> None:
    if not Path(location).expanduser().exists():  # it may yet be a glob or a data set on the hub
        from trainloop.data.io.readers import Reader  # late, since that takes a second

        _ = Reader(location, known_columns=(), split="test").listing
