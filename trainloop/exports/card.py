"""The export's record and model card. Neither names a local path."""

import re
from pathlib import Path
from typing import Any

import yaml

from trainloop import __version__
from trainloop.config.config import Config
from trainloop.config.setting import is_code
from trainloop.data.dataset import Data, Part

# By the file that gives it away: the library that loads an export, and its title.
_KINDS = {
    "modules.json": ("sentence-transformers", "A text encoder"),
    "hypernetwork.json": ("trainloop", "A hypernetwork that writes LoRA adapters"),
    "adapter_config.json": ("peft", "A LoRA adapter"),
}
CARD = "README.md"
_PLAIN_MODEL = ("transformers", "A fine-tuned model")


def export_record(config: Config, data: Data | None, step: int | None, results: dict[str, Any]) -> dict[str, Any]:
    settings = config.run_shaping_settings() | config.encoding_settings()
    settings["task"] = Path(config.model.task).name
    settings |= {"adam_betas": list(config.optim.betas), "adam_eps": config.optim.adam_eps}
    for name, values in config.settings_with("names_code").items():
        if values:
            settings[name] = list(map(_without_path, values))
    if isinstance(settings["lora_config"], dict):
        options = settings["lora_config"].items()
        settings["lora_config"] = {
            name: value for name, value in options if value and name != "base_model_name_or_path"
        }

    base_model = config.model.model_name
    if config.objects.model is not None:
        base_model = config.objects.model.name_or_path

    training_parts = data.train.parts if data else []
    test_parts = data.parts[len(training_parts) :] if data else []
    return {
        "trainloop_version": __version__,
        "base_model": public_name(base_model),
        "base_model_is_local": Path(base_model).expanduser().exists(),
        "base_revision": config.model.revision,
        "step": step,
        "training_data": [describe_rows(part) for part in training_parts],
        "test_data": [describe_rows(part) for part in test_parts],
        "settings": settings,
        "results": {name: value for name, value in results.items() if name != "step"},
    }


def public_name(model: str) -> str:
    path = Path(model).expanduser()
    if not model:
        return "a model built in Python"
    return path.resolve().name if path.exists() or path.is_absolute() else model


def _without_path(value: str) -> str:
    """A local model is written like a function, since no export brings either along."""
    if is_code(value):
        return Path(value).name
    return f"model:{Path(value).name}" if Path(value).is_absolute() else value


def describe_rows(part: Part) -> dict[str, Any]:
    if part.is_a_sample:
        return {"name": part.name, "rows": "streamed", "formats": dict.fromkeys(part.statistics.formats, "streamed")}
    return {"name": part.name, "rows": len(part.positions), "formats": dict(part.statistics.formats)}


def model_card(record: dict[str, Any], folder: Path, further_sections: dict[str, Any] | None = None) -> str:
    """For what has been saved in `folder`."""

    def block(content: Any) -> str:
        """Indented, so that nothing in a user's names can be read as Markdown."""
        return "".join(f"    {line}\n" for line in yaml.safe_dump(content, sort_keys=False).splitlines())

    library, title = next((kind for file, kind in _KINDS.items() if (folder / file).exists()), _PLAIN_MODEL)
    if record["settings"].get("task") == "classification":  # a reranker may have a text encoder's files
        library, title = _PLAIN_MODEL
    header: dict[str, Any] = {"library_name": library, "tags": ["trainloop"]}
    if not record["base_model_is_local"]:
        header["base_model"] = record["base_model"]
    sections = {
        "Base model": {"name": record["base_model"]},
        "Data": {"training": record["training_data"], "test": record["test_data"]},
        "Settings": {name: value for name, value in record["settings"].items() if value is not None},
        "Results": {"updates": record["step"]} | record["results"],
    }
    if record.get("base_revision"):
        sections["Base model"]["revision"] = record["base_revision"]
    if "general_text" in record:
        sections["Forgetting, on general text"] = record["general_text"]
    if len(stages := record.get("stages", [])) > 1:
        shown = ("task", "started_from", "training_data")
        sections["Stages"] = {number: {name: each[name] for name in shown} for number, each in enumerate(stages, 1)}
    sections |= further_sections or {}
    version = record["trainloop_version"]
    body = "\n".join(f"## {name}\n\n{block(content)}" for name, content in sections.items())
    return f"---\n{yaml.safe_dump(header)}---\n\n# {title}\n\nTrained with trainloop {version}.\n\n{body}"


def is_unedited_card(text: str) -> bool:
    """Whether it has the form that `model_card` gives, and nothing besides."""
    header = r"---\n(?:base_model: .*\n)?library_name: .*\ntags:\n- trainloop\n---\n"
    titles = "|".join(title for _, title in [*_KINDS.values(), _PLAIN_MODEL])
    sections = r"(?:\n## .*\n\n(?:    .*\n)+)+"
    return re.fullmatch(rf"{header}\n# (?:{titles})\n\nTrained with trainloop \S+\.\n{sections}", text) is not None
