"""The files that make a saved encoder a sentence-transformers model, in the layout that all its versions read."""

import json
from pathlib import Path

_POOLING_MODES = {"cls": "cls_token", "mean": "mean_tokens", "last": "lasttoken"}


def write_modules(folder: Path, width: int, pooling: str, similarity: str, max_length: int) -> None:
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    files = {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules)
        ],
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": False},
        "config_sentence_transformers.json": {"similarity_fn_name": similarity},
        "1_Pooling/config.json": {"word_embedding_dimension": width}
        | {f"pooling_mode_{mode}": name == pooling for name, mode in _POOLING_MODES.items()},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
