"""Tiny tokenizers that split and merge as those of the real families do."""

import json
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import transformers
from tokenizers import Regex, pre_tokenizers

from tests import tiny

_CORPUS = [
    " ".join(tiny.WORDS),
    "What is the capital of France? Zoë paid $1,234.50 for 12; she'll want:\n\n  - 2025",
] * 3
_SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PATTERNS = {
    "llama 3": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + _REST,
    "qwen": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}" + _REST,
    "tekken": rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|\p{{N}}"
    + _REST.replace(r"[\r\n]*", r"[\r\n/]*"),
}
SIZE = 384
# Puts the system prompt before the last question, as Mistral's does.
INSTRUCT = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "[INST] {% if loop.last and system %}{{ system + '\\n\\n' }}{% endif %}{{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def byte_level(kind, adds_bos=False, chat_template=tiny.CHATML, special_tokens=_SPECIAL):
    """The first two special tokens are the BOS and the EOS."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_PATTERNS[kind]), "isolated"), as_bytes])
    bpe.decoder = tokenizers.decoders.ByteLevel()
    options = {"special_tokens": special_tokens, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    bpe.train_from_iterator(
        _CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=SIZE - 8, show_progress=False, **options)
    )
    bos, eos = special_tokens[:2]
    if adds_bos:
        bpe.post_processor = tokenizers.processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, 0)])
    special = {"bos_token": bos, "eos_token": eos, "chat_template": chat_template}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, **special)


def published(kind, template, adds_bos, *special_tokens):
    """With a family's own chat template, as TRL ships it."""
    file = Path(find_spec("trl").origin).with_name("chat_templates") / f"{template}.jinja"
    return byte_level(kind, adds_bos, file.read_text(encoding="utf-8"), list(special_tokens))


def sentencepiece(chat_template=INSTRUCT, adds_bos=True):
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Metaspace()
    lines = [line for text in _CORPUS for line in text.split("\n")]
    bpe.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(vocab_size=120, show_progress=False))
    trained = json.loads(bpe.to_str())["model"]
    tokens = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *trained["vocab"]]
    vocabulary, merges = {token: index for index, token in enumerate(tokens)}, list(map(tuple, trained["merges"]))
    return transformers.LlamaTokenizer(vocabulary, merges, chat_template=chat_template, add_bos_token=adds_bos)
