"""Writes a tokenizer, its chat template and its stop tokens in llama.cpp's format."""

import json
import re
from typing import Any

import gguf

from trainloop.export.serving.prompting import Prompting

Rules = dict[str, Any]  # the content of tokenizer.json

# llama.cpp reads no rules for splitting text into words. It has its own, by name. These parts of a pattern tell which.
_SPLITTERS = {
    "tekken": (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*", r"|\p{N}|"),
    "llama-bpe": (r"(?i:'s|'t|'re", r"]?\p{L}+|\p{N}{1,3}|"),
    "qwen2": (r"(?i:'s|'t|'re", r"]?\p{L}+|\p{N}|"),
}


def unsupported(tokenizer: Any) -> str | None:
    """What about this tokenizer cannot be converted here."""
    rules = _rules(tokenizer) if tokenizer.is_fast else None
    if rules and rules["model"]["type"] == "BPE" and (rules["model"].get("byte_fallback") or _splitter(rules)):
        return None
    return "this kind of tokenizer"


def write_vocabulary(writer: gguf.GGUFWriter, prompting: Prompting, size: int) -> None:
    """`size` counts the embedding's rows, of which the last may belong to no token."""
    tokenizer, rules = prompting.tokenizer, _rules(prompting.tokenizer)
    known = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
    tokens = [known.get(token_id, f"[PAD{token_id}]") for token_id in range(size)]
    kinds = [gguf.TokenType.NORMAL if token_id in known else gguf.TokenType.UNUSED for token_id in range(size)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in rules["model"]["merges"]]

    if rules["model"].get("byte_fallback"):
        _write_sentencepiece(writer, prompting, tokens, merges)
        for token_id, token in enumerate(tokens):
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                kinds[token_id] = gguf.TokenType.BYTE
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(str(_splitter(rules)))
        writer.add_token_merges([" ".join(merge) for merge in merges])

    write_prompting(writer, prompting, tokens, kinds)


def write_prompting(writer: gguf.GGUFWriter, prompting: Prompting, tokens: list[str], kinds: list[Any]) -> None:
    """The tokens with those that were added, the stops and the template: all that a run may have changed."""
    for token_id, token in prompting.tokenizer.added_tokens_decoder.items():
        if token_id < len(tokens):
            is_control = token_id in prompting.control_ids
            tokens[token_id] = token.content
            kinds[token_id] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _write_special_tokens(writer, prompting)
    if prompting.chat:
        writer.add_chat_template(prompting.chat.template.standalone(prompting.system_prompt, prompting.tools))


def _write_sentencepiece(
    writer: gguf.GGUFWriter, prompting: Prompting, tokens: list[str], merges: list[list[str]]
) -> None:
    """llama.cpp merges whichever pair gives the token with the highest score, so earlier merges get higher ones."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge), rank)
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])

    # It starts a word either at every start and after every control token, or never. A chat starts with such a token.
    tokenizer = prompting.tokenizer
    sample = f"{tokenizer.eos_token}a" if prompting.chat else "a"
    writer.add_add_space_prefix("\N{LOWER ONE EIGHTH BLOCK}" in "".join(tokenizer.tokenize(sample)))


def _write_special_tokens(writer: gguf.GGUFWriter, prompting: Prompting) -> None:
    tokenizer, stop_ids = prompting.tokenizer, prompting.stop_ids
    writer.add_bos_token_id(stop_ids[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    writer.add_add_bos_token(prompting.adds_bos)
    writer.add_add_eos_token(False)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    # llama.cpp stops at these three, and Ollama at all of the list.
    slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token_id in zip(slots, stop_ids, strict=False):
        add(token_id)
    writer.add_array("tokenizer.ggml.eos_token_ids", stop_ids)


def _rules(tokenizer: Any) -> Rules:
    return json.loads(tokenizer.backend_tokenizer.to_str())


def _splitter(rules: Rules) -> str | None:
    pre_tokenizer = rules["pre_tokenizer"] or {"type": None}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    if any(step.get("add_prefix_space") for step in steps):
        return None
    kinds = [step["type"] for step in steps]
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
        return "smollm"
    if kinds == ["Split", "ByteLevel"]:
        pattern = steps[0]["pattern"].get("Regex", "")
        return next((name for name, parts in _SPLITTERS.items() if all(part in pattern for part in parts)), None)
    return None
