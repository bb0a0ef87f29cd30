"""Saves a random model with the shape of a published one, for a benchmark without the network."""

import argparse
import json
from pathlib import Path

import torch
import transformers

from tests import tiny


def shape(family, layers, width, inner, heads, head_width, vocabulary, tied):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": head_width}
    return {"family": family, "tie_word_embeddings": tied} | sizes | attention


SHAPES = {
    "qwen3-0.6b": shape("qwen3", 28, 1024, 3072, 16, 128, 151936, tied=True),
    "llama-1b": shape("llama", 16, 2048, 8192, 32, 64, 128256, tied=True),
    "llama-8b": shape("llama", 32, 4096, 14336, 32, 128, 128256, tied=False),
}
SHAPES["qwen3.5-0.8b"] = shape("qwen3_5_text", 24, 1024, 3584, 8, 256, 248320, tied=True) | {
    "num_key_value_heads": 2,
    "layer_types": None,  # three recurrent layers to each with attention
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 128),
}
# Qwen3-30B-A3B's layers, with half of their experts and a sixth of their number.
SHAPES["qwen3-moe"] = shape("qwen3_moe", 8, 2048, 6144, 32, 128, 151936, tied=False) | {
    "num_key_value_heads": 4,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "mlp_only_layers": [],
    "router_aux_loss_coef": 0.0,
}
# With these a model keeps its depth, and its arithmetic costs next to nothing.
NARROW = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": tiny.VOCAB}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}


def save(folder, name, narrow=False, **cuts):
    options = SHAPES[name] | (NARROW if narrow else {}) | {"max_position_embeddings": 8192, "initializer_range": 0.02}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a CPU takes minutes to draw 8B weights
        return tiny.save(folder, dtype=torch.bfloat16, **options | cuts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--shape", choices=SHAPES, default="llama-1b")
    parser.add_argument("--narrow", action="store_true", help="only its depth, for a dry run on a CPU")
    parser.add_argument(
        "--tokenizer", help="a folder with one to use instead of the tests', which spells out most words"
    )
    parser.add_argument("--cut", type=json.loads, default={}, help="changes to the config, as JSON")
    options = parser.parse_args()
    save(options.folder, options.shape, options.narrow, **options.cut)
    if options.tokenizer:
        Path(options.folder, "chat_template.jinja").unlink()
        transformers.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(options.folder)
