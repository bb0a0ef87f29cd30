"""Tiny random models, a tokenizer for them, and rows."""

import random
from functools import cache

import tokenizers
import torch
import transformers

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "under",
    "mat",
    "tree",
    "yes",
    "no",
    "red",
    "blue",
    "one",
    "two",
    "Answer:",
    "Hello",
    "world",
    "user",
    "assistant",
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB = 320
_ATTENTION = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_HEADS = _ATTENTION | {"head_dim": 8}
_EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
_DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_DELTA_RULE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
FAMILIES = {
    "llama": _ATTENTION,
    "mistral": _HEADS | {"sliding_window": 8},
    "qwen2": _ATTENTION | {"vocab_size": 384},
    "qwen3": _HEADS | {"tie_word_embeddings": True},
    "gemma2": _HEADS | {"sliding_window": 8, "final_logit_softcapping": 0.1, "attn_logit_softcapping": 0.05},
    "cohere": _ATTENTION | {"logit_scale": 0.3},
    "granite": _ATTENTION | {"logits_scaling": 0.25},
    "gpt2": {"n_embd": 32, "n_head": 4, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "phi": _ATTENTION,
    "phi3": _ATTENTION,
    "bloom": {"hidden_size": 32, "n_head": 4},
    "mixtral": _ATTENTION | _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _HEADS | _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "mamba": {"hidden_size": 32, "state_size": 4},
    "falcon_h1": _HEADS
    | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "qwen3_5_text": _HEADS | _DELTA_RULE,
    "qwen3_next": _HEADS
    | _DELTA_RULE
    | _EXPERTS
    | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 14}
_VIT = _VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28}
TOWERS = {
    "gemma3": ("gemma3_text", _VIT),
    "mistral3": ("mistral", _VIT | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": ("qwen3_5_text", _VISION | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}),
}
ENCODERS = {
    "bert": _ATTENTION | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "roberta": _ATTENTION | {"pad_token_id": 1},
    "distilbert": {"dim": 32, "hidden_dim": 48, "n_heads": 4, "pad_token_id": 1},
    "deberta-v2": _ATTENTION | {"pad_token_id": 1, "pooler_hidden_size": 32},
    "modernbert": _ATTENTION | {"pad_token_id": 1, "cls_token_id": 0, "sep_token_id": 1, "local_attention": 8},
}


@cache
def _trained_bpe():
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([" " + " ".join(WORDS), *[" yes"] * 5], trainer)
    return bpe.to_str()


def tokenizer(adds_bos=False, chat_template=CHATML):
    """Byte-level BPE whose padding token is its EOS."""
    bpe = tokenizers.Tokenizer.from_str(_trained_bpe())
    if adds_bos:
        bpe.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, chat_template=chat_template, **special)


def model(family="llama", **overrides):
    common = {"vocab_size": VOCAB, "num_hidden_layers": 2, "max_position_embeddings": 256, "initializer_range": 0.1}
    common |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **common | (FAMILIES | ENCODERS).get(family, _HEADS) | overrides)
    torch.manual_seed(0)
    loader = transformers.AutoModelForMaskedLM if family in ENCODERS else transformers.AutoModelForCausalLM
    return loader.from_config(config).eval()


def model_with_tower(family):
    text_family, vision = TOWERS[family]
    text = model(text_family).config.to_dict()
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, tie_word_embeddings=False
    )
    config.mm_tokens_per_image = 4
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def save(folder, family="llama", dtype=torch.float32, adds_bos=False, chat_template=CHATML, **overrides):
    transformers.logging.disable_progress_bar()
    model(family, **overrides).to(dtype).save_pretrained(folder)
    tokenizer(adds_bos, chat_template).save_pretrained(folder)
    return str(folder)


def rows(count, seed=0):
    generator = random.Random(seed)

    def text(words):
        return " ".join(generator.choices(WORDS, k=words))

    lengths = [1, 3, 20, 50, 7, 2, 12]
    return [
        {"prompt": text(generator.randint(1, 9)), "completion": " " + text(lengths[index % len(lengths)])}
        for index in range(count)
    ]
