"""The export's record and model card. Neither names a local path."""

from pathlib import Path
from typing import Any

import yaml

from trainloop import __version__
from trainloop.config import Config
from trainloop.data.dataset import Data, Part

# By the file that gives it away: the library that loads an export, and its title.
_KINDS = {
    "modules.json": ("sentence-transformers", "A text encoder"),
    "hypernetwork.json": ("trainloop", "A hypernetwork that writes LoRA adapters"),
    "adapter_config.json": ("peft", "A LoRA adapter"),
}
_PLAIN_MODEL = ("transformers", "A fine-tuned model")


def export_record(
    config: Config, data: Data, step: int, results: dict[str, Any], facts: dict[str, Any]
) -> dict[str, Any]:
    def describe(part: Part) -> dict[str, Any]:
        return {"name": part.name, "rows": len(part.positions), "formats": dict(part.statistics.formats)}

    settings = config.run_shaping_settings() | config.encoding_settings()
    settings["task"] = Path(config.task).name
    if isinstance(settings["lora_config"], dict):
        settings["lora_config"] = {
            k: v for k, v in settings["lora_config"].items() if v and k != "base_model_name_or_path"
        }
    is_local = Path(config.model_name).expanduser().exists()
    return {
        "trainloop_version": __version__,
        "base_model": Path(config.model_name).resolve().name if is_local else config.model_name,
        "base_model_is_local": is_local,
        "step": step,
        "training_data": list(map(describe, data.train.parts)),
        "test_data": [describe(part) for examples in data.tests.values() for part in examples.parts],
        "settings": settings,
        "results": {name: value for name, value in results.items() if name != "step"},
    } | facts


def model_card(record: dict[str, Any], folder: Path) -> str:
    """For what has been saved in `folder`."""

    def block(content: Any) -> str:
        """Indented, so that nothing in a user's names can be read as Markdown."""
        return "".join(f"    {line}\n" for line in yaml.safe_dump(content, sort_keys=False).splitlines())

    library, title = next((kind for file, kind in _KINDS.items() if (folder / file).exists()), _PLAIN_MODEL)
    header: dict[str, Any] = {"library_name": library, "tags": ["trainloop"]}
    if not record["base_model_is_local"]:
        header["base_model"] = record["base_model"]
    sections = {
        "Base model": {"name": record["base_model"]},
        "Data": {"training": record["training_data"], "test": record["test_data"]},
        "Settings": {name: value for name, value in record["settings"].items() if value is not None},
        "Results": {"updates": record["step"]} | record["results"],
    }
    if "privacy" in record:
        sections["Differential privacy of the training edges"] = record["privacy"]
    version = record["trainloop_version"]
    body = "\n".join(f"## {name}\n\n{block(content)}" for name, content in sections.items())
    return f"---\n{yaml.safe_dump(header)}---\n\n# {title}\n\nTrained with trainloop {version}.\n\n{body}"
