"""Saves a random Llama of 1.2 billion parameters, for a race without the network."""

import argparse
from pathlib import Path

import torch
import transformers

from tests import tiny

LLAMA_1B = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--tiny", action="store_true", help="the tests' size instead, for a rehearsal on a CPU")
    parser.add_argument(
        "--tokenizer", help="a folder with one to use instead of the tests', which spells out most words"
    )
    options = parser.parse_args()
    shape = {} if options.tiny else LLAMA_1B
    common = {"max_position_embeddings": 8192, "tie_word_embeddings": True, "initializer_range": 0.02}
    tiny.save(options.folder, dtype=torch.bfloat16, **common, **shape)
    if options.tokenizer:
        Path(options.folder, "chat_template.jinja").unlink()
        transformers.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(options.folder)
