"""Writes a model's sizes and weights in llama.cpp's format."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from trainloop.export.serving.gguf_vocabulary import write_vocabulary
from trainloop.export.serving.prompting import Prompting

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,  # SmolLM and SmolLM2 too
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
}
# There llama.cpp rotates neighbouring dimensions of a head. transformers pairs its two halves.
_ROTATE_NEIGHBOURS = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.SMOLLM3)
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def unsupported(config: Any) -> str | None:
    """What about this model cannot be converted here."""
    if config.model_type not in ARCHITECTURES:
        return f"models of the type {config.model_type}"
    if config.hidden_act != "silu":
        return f"the activation {config.hidden_act}"
    if config.rope_parameters["rope_type"] not in _ROPE_TYPES:
        return f"{config.rope_parameters['rope_type']} rotary embeddings"
    return None


def write_gguf(model: Any, prompting: Prompting, name: str, path: Path) -> None:
    """Matrices are rounded to fp16."""
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], use_temp_file=False)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _write_sizes(writer, config)
    _write_rope(writer, model)
    write_vocabulary(writer, prompting, config.vocab_size)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for own_name, parameter in model.named_parameters():  # a tied head is left out, and llama.cpp then ties it
        tensor, layer = parameter.detach(), own_name.split(".")[-2]
        if architecture in _ROTATE_NEIGHBOURS and layer in heads:
            tensor = _with_halves_interleaved(tensor, heads[layer])
        if tensor.dim() > 1 and tensor.abs().max() < torch.finfo(torch.float16).max:
            tensor = tensor.half()
        writer.add_tensor(names.get_name(own_name, try_suffixes=(".weight", ".bias")) or own_name, tensor.numpy())

    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def unsupported_window(config: Any) -> int | None:
    """For these families llama.cpp has no sliding window, so it is exact only within one."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if config.model_type not in ARCHITECTURES or "sliding_attention" not in layer_types:
        return None
    window = getattr(config, "sliding_window", None)
    return window if window and window < config.max_position_embeddings else None


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _write_sizes(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(unsupported_window(config) or config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _write_rope(writer: gguf.GGUFWriter, model: Any) -> None:
    rope, size = model.config.rope_parameters, _head_size(model.config)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":  # llama.cpp takes what each frequency is divided by
        unscaled = rope["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (unscaled / model.model.rotary_emb.inv_freq).float().numpy())
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        stretch = rope["factor"] or model.config.max_position_embeddings / rope["original_max_position_embeddings"]
        writer.add_rope_scaling_factor(stretch)
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _with_halves_interleaved(tensor: Tensor, heads: int) -> Tensor:
    return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
