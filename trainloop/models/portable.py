"""Adds to a saved config and tokenizer what transformers 4.57 needs to read them as version 5 does.

Many servers pin 4.57. It knows none of version 5's new keys, and takes its defaults in their place without a word.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Json = dict[str, Any]

# In 4.57, the first is unknown, and the others overrule tokenizer.json with habits of their own.
_READ_AS_PLAIN_FILE = (
    *("TokenizersBackend", "LlamaTokenizer", "CodeLlamaTokenizer"),
    *("GemmaTokenizer", "CohereTokenizer", "GPTNeoXTokenizer"),
)
# Where a family had names of its own.
_THETA = {"gpt_neox": "rotary_emb_base", "modernbert": "global_rope_theta"}
_LOCAL_THETA = {"gemma3_text": "rope_local_base_freq", "gemma3n_text": "rope_local_base_freq"}
_LOCAL_THETA |= {"modernbert": "local_rope_theta"}
_ROTATED_SHARE = {"gpt_neox": "rotary_pct"}
_SAYS_NUM_EXPERTS = ("qwen3_moe", "qwen3_vl_moe_text")


@contextmanager
def _editing(path: Path) -> Iterator[Json]:
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def make_config_portable(folder: Path) -> None:
    with _editing(folder / "config.json") as config:
        _add_earlier_names(config)


def _add_earlier_names(config: Json) -> None:
    for part in config.values():
        if isinstance(part, dict) and "model_type" in part:  # that of the text model, or of a tower
            _add_earlier_names(part)
    if "tie_word_embeddings" in config and isinstance(config.get("text_config"), dict):
        config["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
    family = config.get("model_type", "")
    if family in _SAYS_NUM_EXPERTS and "num_local_experts" in config:
        config["num_experts"] = config["num_local_experts"]

    rope = config.get("rope_parameters") or {}
    if family in _LOCAL_THETA and rope.get("sliding_attention"):
        config[_LOCAL_THETA[family]] = rope["sliding_attention"]["rope_theta"]
    rope = dict(rope.get("full_attention") or rope)
    if "rope_theta" not in rope:
        return
    config[_THETA.get(family, "rope_theta")] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        config[_ROTATED_SHARE.get(family, "partial_rotary_factor")] = rope.pop("partial_rotary_factor")
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        config["rope_scaling"] = rope


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    tokenizer.save_pretrained(folder)
    with _editing(folder / "tokenizer_config.json") as config:
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        if named := config.get("model_specific_special_tokens"):  # such as image_token, which a processor asks for
            config["extra_special_tokens"] = named
        if config.get("tokenizer_class") in _READ_AS_PLAIN_FILE and "auto_map" not in config:
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
            config["model_input_names"] = tokenizer.model_input_names
            config["padding_side"] = tokenizer.padding_side
            config["add_prefix_space"] = getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", False)
