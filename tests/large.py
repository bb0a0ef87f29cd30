"""The shapes of large published models, from their makers' configs. Only the configs exist here."""

import transformers

_LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072, "dtype": "bfloat16"}


def _sizes(hidden, inner, layers, heads):
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


_SIGLIP = _sizes(1152, 4304, 27, 16) | {"image_size": 896, "patch_size": 14, "vision_use_head": False}
_GEMMA = {"vocab_size": 262208, "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "router_aux_loss_coef": 0.001}
MODELS = {
    "llama-1b": ("llama", _LLAMA | _sizes(2048, 8192, 16, 32) | {"tie_word_embeddings": True}),
    "llama-7b": ("llama", _sizes(4096, 11008, 32, 32) | {"max_position_embeddings": 4096, "dtype": "bfloat16"}),
    "llama-8b": ("llama", _LLAMA | _sizes(4096, 14336, 32, 32)),
    "llama-70b": ("llama", _LLAMA | _sizes(8192, 28672, 80, 64)),
    "gemma3-27b": ("gemma3", {"text_config": _GEMMA | _sizes(5376, 21504, 62, 32), "vision_config": _SIGLIP}),
    "qwen3-30b": ("qwen3_moe", _EXPERTS | _sizes(2048, 6144, 48, 32) | {"num_key_value_heads": 4, "head_dim": 128}),
    "llama4-scout": ("llama4", {}),
    "gemma4": ("gemma4", {}),
}


def save_config(folder, name):
    family, sizes = MODELS[name]
    transformers.AutoConfig.for_model(family, **sizes).save_pretrained(folder)
    return str(folder)
