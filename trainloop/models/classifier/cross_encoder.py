"""The files in which sentence-transformers' CrossEncoder saves how it reads a pair and how it scales the score."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainloop.config.files import read_json_object
from trainloop.errors import UsageError, reading
from trainloop.models.loading import Source

MODULES, OF_MODEL, OF_TEXT = "modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"
NO_ACTIVATION = {"activation_fn": "torch.nn.modules.linear.Identity"}
# The settings of OF_TEXT that leave a pair's tokens as they are.
_HARMLESS = ("transformer_task", "modality_config", "module_output_name", "unpad_inputs")


@dataclass(frozen=True)
class CrossEncoderFiles:
    """Many rerankers have none. They keep their activation in config.json, which an export has anyway."""

    contents: dict[str, Any] = field(default_factory=dict)
    prompt: str = ""  # it goes before a row's first text

    @classmethod
    def read(cls, source: Source) -> "CrossEncoderFiles":
        """Refuses a model whose score is not that of transformers' own classifier on the pair."""
        of_model = _settings_in(source, OF_MODEL)
        listing = source.find_file(MODULES) if of_model.get("model_type") == "CrossEncoder" else None
        if listing is None:
            return cls()
        of_text = _settings_in(source, OF_TEXT)
        with reading(listing.parent, "Copy or download the model again."):
            modules = json.loads(listing.read_bytes())
            prompt = (of_model.get("prompts") or {}).get(of_model.get("default_prompt_name")) or ""
            unsupported = [f"a {module['type'].rpartition('.')[2]} module" for module in modules[1:]]
        unsupported += [name for name, value in of_text.items() if value and name not in _HARMLESS]
        if "message" in (of_text.get("modality_config") or {}):
            unsupported.append("a chat template around every pair")
        if unsupported:
            raise UsageError(
                f"{source.name} is a CrossEncoder with {' and '.join(unsupported)}, which trainloop cannot follow. "
                "Use sentence-transformers for it, or train a new head with --output-per-class."
            )
        return cls({MODULES: modules, OF_MODEL: of_model, OF_TEXT: of_text}, prompt)

    def write(self, folder: Path, without_activation: bool) -> None:
        for name, content in self.contents.items():
            if name == OF_MODEL and without_activation:
                content = content | NO_ACTIVATION
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _settings_in(source: Source, name: str) -> dict[str, Any]:
    file = source.find_file(name)
    return read_json_object(file) if file else {}
