"""Finds what a model's config says and its GGUF file cannot."""

import copy
import dataclasses
import math
from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# The file holds these, or its tensors or its context length follow from them.
_WRITTEN = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "hidden_act", "tie_word_embeddings"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "rope_parameters"),
)
_ONLY_FOR_LLAMA = ("attention_bias", "mlp_bias")
_CHANGE_NO_ANSWER = ("initializer_range", "attention_dropout", "use_cache", "pretraining_tp")
_WRITTEN_OF_ROPE = (
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor"),
)


def dropped_keys(config: Any) -> list[str]:
    """Those that differ in a config which is built again from only what is written."""
    written = [*_WRITTEN, *(_ONLY_FOR_LLAMA if config.model_type == "llama" else ())]
    names = {field.name for field in dataclasses.fields(config)}
    rebuilt = type(config)(**{name: copy.deepcopy(getattr(config, name)) for name in names.intersection(written)})

    of_any_model = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    of_the_family = [name for name in names - of_any_model - set(_CHANGE_NO_ANSWER) if not name.endswith("_token_id")]
    dropped = sorted(name for name in of_the_family if getattr(config, name) != getattr(rebuilt, name))
    return dropped + _dropped_rope_keys(config)


def _dropped_rope_keys(config: Any) -> list[str]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return []
    rebuilt = copy.deepcopy(config)
    rebuilt.rope_parameters = {name: value for name, value in rope.items() if name in _WRITTEN_OF_ROPE}
    rebuilt.partial_rotary_factor = None
    compute = ROPE_INIT_FUNCTIONS[rope["rope_type"]]
    (frequencies, scale), (written_frequencies, written_scale) = compute(config), compute(rebuilt)
    if torch.equal(frequencies, written_frequencies) and math.isclose(scale, written_scale, rel_tol=1e-4):
        return []
    return sorted(rope.keys() - set(_WRITTEN_OF_ROPE))
