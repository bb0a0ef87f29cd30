"""The export's record and model card. Neither names a local path."""

from pathlib import Path
from typing import Any

import yaml

from trainloop import __version__
from trainloop.config import ENCODING_SETTINGS, Config
from trainloop.data.dataset import Data, Part


def export_record(
    config: Config, data: Data, step: int, results: dict[str, Any], facts: dict[str, Any]
) -> dict[str, Any]:
    def describe(part: Part) -> dict[str, Any]:
        return {"name": part.name, "rows": len(part.positions), "formats": dict(part.statistics.formats)}

    settings = config.run_shaping_settings() | {name: getattr(config, name) for name in ENCODING_SETTINGS}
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


def model_card(record: dict[str, Any], is_adapter: bool) -> str:
    def block(content: Any) -> str:
        """Indented, so that nothing in a user's names can be read as Markdown."""
        return "".join(f"    {line}\n" for line in yaml.safe_dump(content, sort_keys=False).splitlines())

    header: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers", "tags": ["trainloop"]}
    if not record["base_model_is_local"]:
        header["base_model"] = record["base_model"]
    sections = {
        "Base model": {"name": record["base_model"]},
        "Data": {"training": record["training_data"], "test": record["test_data"]},
        "Settings": {name: value for name, value in record["settings"].items() if value is not None},
        "Results": {"updates": record["step"]} | record["results"],
    }
    version = record["trainloop_version"]
    title = "A LoRA adapter" if is_adapter else "A fine-tuned model"
    body = "\n".join(f"## {name}\n\n{block(content)}" for name, content in sections.items())
    return f"---\n{yaml.safe_dump(header)}---\n\n# {title}\n\nTrained with trainloop {version}.\n\n{body}"
