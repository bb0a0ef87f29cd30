"""Saves a random model with the shape of a published one, for a benchmark without the network."""

import argparse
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
# With these a model keeps its depth, and its arithmetic costs next to nothing.
NARROW = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": tiny.VOCAB}
NARROW |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}


def save(folder, name, narrow=False):
    options = SHAPES[name] | (NARROW if narrow else {}) | {"max_position_embeddings": 8192, "initializer_range": 0.02}
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a CPU takes minutes to draw 8B weights
        return tiny.save(folder, dtype=torch.bfloat16, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--shape", choices=SHAPES, default="llama-1b")
    parser.add_argument("--narrow", action="store_true", help="only its depth, for a rehearsal on a CPU")
    parser.add_argument(
        "--tokenizer", help="a folder with one to use instead of the tests', which spells out most words"
    )
    options = parser.parse_args()
    save(options.folder, options.shape, options.narrow)
    if options.tokenizer:
        Path(options.folder, "chat_template.jinja").unlink()
        transformers.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(options.folder)
