"""Saves a random Llama of 1.2 billion parameters, for a race without the network: FOLDER [LAYERS]."""

import sys

import torch

from tests import tiny

if __name__ == "__main__":
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    shape |= {"num_hidden_layers": int(sys.argv[2]) if len(sys.argv) > 2 else 16, "max_position_embeddings": 8192}
    tiny.save(
        sys.argv[1], dtype=torch.bfloat16, vocab_size=128256, tie_word_embeddings=True, initializer_range=0.02, **shape
    )
