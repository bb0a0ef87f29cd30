"""What a model has said, as both rewards and metrics get it."""

import re
import unicodedata
from functools import lru_cache
from typing import Any

from trainloop.models.language_model import LanguageModel

_REASONING_TAG = re.compile(r"[<\[](/?)[\w:]*think\w*[>\]]", re.IGNORECASE)
TOKENS_OF_A_TAG = 16


def as_said(model: LanguageModel, prompt: list[int], answer: list[int]) -> str:
    """With a reasoning tag that the prompt has opened, and without the tokens that only frame a text or a turn."""
    tokenizer = model.tokenizer
    end_of_prompt = tokenizer.decode(prompt[-TOKENS_OF_A_TAG:])
    tags = list(_REASONING_TAG.finditer(end_of_prompt))
    opening = ""
    if tags and not tags[-1][1] and not end_of_prompt[tags[-1].end() :].strip():
        opening = end_of_prompt[tags[-1].start() :]
    left_out = _framing_tokens(tokenizer)
    return opening + tokenizer.decode([token for token in answer if token not in left_out])


@lru_cache(maxsize=1)
def _framing_tokens(tokenizer: Any) -> set[int]:
    """Any other special token may be one that the user has added, in this run or an earlier one."""
    framing = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}
    for token_id, token in tokenizer.added_tokens_decoder.items():
        is_the_templates = token.special and token.content in str(tokenizer.chat_template)
        if is_the_templates and not _REASONING_TAG.fullmatch(token.content):
            framing.add(token_id)
    return framing


def final_answer(text: str) -> str:
    """What follows the reasoning, in Unicode's composed form. Reasoning that never closes leaves nothing."""
    tags = list(_REASONING_TAG.finditer(text))
    if tags:
        text = text[tags[-1].end() :] if tags[-1][1] else ""
    return unicodedata.normalize("NFC", text.strip())
