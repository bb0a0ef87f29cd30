"""Writes a model and its tokenizer in the form that plain transformers or peft loads, also in earlier versions."""

import copy
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import transformers
from torch import Tensor, nn

from trainloop import compat
from trainloop.models.loading import Source, quiet_transformers
from trainloop.models.parts import PROCESSOR_FILES, has_tower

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


def is_exported(parameter: nn.Parameter, model: Any, with_embeddings: bool) -> bool:
    """An adapter is saved without its base model."""
    if not isinstance(model, peft.PeftModel) or parameter.requires_grad:
        return True
    if not with_embeddings:
        return False
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    return any(parameter is candidate for layer in layers for candidate in layer.parameters())


def save_model(
    model: Any, weights: dict[nn.Parameter, Tensor], source: Source, folder: Path, with_embeddings: bool = False
) -> None:
    """`weights` holds the whole value of each exported parameter; the model itself may be sharded."""
    if isinstance(model, peft.PeftModel):
        state = {name: weights[p] for name, p in model.named_parameters(remove_duplicate=False) if p in weights}
        with quiet_transformers(), compat.without_importing_deepspeed():
            model.save_pretrained(folder, state_dict=state, save_embedding_layers=with_embeddings)
        return

    if model.can_generate():
        model = with_tower(model, source)
    dtype = next(iter(weights.values())).dtype
    for parameter in model.parameters():
        if parameter not in weights:  # of a tower that was not loaded for training
            parameter.data = parameter.data.to(dtype)
    state = {name: weights.get(p, p.data) for name, p in model.named_parameters(remove_duplicate=False)}
    persistent = model.state_dict().keys()
    state |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name in persistent}
    with quiet_transformers(), compat.without_importing_deepspeed():
        model.save_pretrained(folder, state_dict=state)
    make_config_portable(folder)
    copy_processor(source, folder)


def with_stop_tokens(generation_config: Any, stop_tokens: list[int]) -> Any:
    config = copy.deepcopy(generation_config)
    config.eos_token_id = stop_tokens
    compat.mark_as_edited(config)
    return config


def save_generation_config(model: Any, stop_tokens: list[int], folder: Path) -> None:
    with_stop_tokens(model.generation_config, stop_tokens).to_json_file(folder / "generation_config.json")


def with_tower(model: Any, source: Source) -> Any:
    """`model` itself or, if it is only the text part of its source, the whole model around its layers."""
    if has_tower(model.config) or not has_tower(source.config):
        return model
    whole_source = copy.copy(source)
    whole_source.auto_class = transformers.AutoModelForImageTextToText
    whole = whole_source.weights(source.config.dtype or model.dtype)  # as stored, so that its text part is never read
    decoder_name = next(name for name, module in whole.named_modules() if module is whole.get_decoder())
    whole.set_submodule(decoder_name, model.get_decoder())
    whole.set_output_embeddings(model.get_output_embeddings())
    whole.config.text_config = copy.deepcopy(model.config)
    whole.config.tie_word_embeddings = model.config.tie_word_embeddings
    whole.generation_config = model.generation_config
    return whole


def copy_processor(source: Source, folder: Path) -> None:
    """As files, because building a processor needs the image libraries."""
    if has_tower(source.config):
        for name in PROCESSOR_FILES:
            if path := source.find_file(name):
                shutil.copyfile(path, folder / name)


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
