"""Finds the prompt of a row whose answers are whole transcripts, as HH-RLHF's are."""

import os
import re
from collections.abc import Sequence

from trainloop.config.groups import DataSettings
from trainloop.data.rows import Row
from trainloop.data.text import prompts
from trainloop.data.text.conversation import Message, strings_in
from trainloop.data.text.formats import Completion
from trainloop.errors import BadRow, abridge

_IDENTIFIER = re.compile(r"[\w.:/-]*", re.ASCII)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def lacks_a_prompt_column(row: Row, settings: DataSettings) -> bool:
    """An empty cell is a missing prompt, and no sign that the answers hold it."""
    return "prompt" not in [*row, *getattr(row, "empty_columns", ())] and prompts.find_prompt(row, settings) is None


def split_at_common_start(row: Row, texts: Sequence[str]) -> list[Completion]:
    """Where TRL's `extract_prompt` splits them."""
    length = len(os.path.commonprefix(texts))  # noqa: RUF071 (characters, not paths)
    if length == min(map(len, texts)) or texts[0][:length].endswith(" "):
        length -= 1  # each answer keeps a character, and a space goes with the word behind it
    prompt = texts[0][:length]

    # Answers may begin alike by chance, while their prompt stands in another column.
    others = [text for text in strings_in(list(dict.values(row))) if text not in texts]
    may_be_elsewhere = any(not _IDENTIFIER.fullmatch(cell) and cell.strip() not in prompt for cell in others)
    if not prompt.strip() or (may_be_elsewhere and not _SPEAKER.match(prompt)):
        raise BadRow(
            f"there is no column 'prompt', and the answers do not begin with one; found {abridge(row)}. "
            "Name its column with --prompt-field."
        )
    return [Completion(prompt, text[length:]) for text in texts]


def as_messages(transcript: str, name: str) -> list[Message]:
    before, *pieces = _SPEAKER.split(transcript)
    if before or not pieces:
        raise BadRow(
            f"there is no column 'prompt', and {name!r} has no turns such as 'Human:' and 'Assistant:' to make a "
            "chat of, as --chat or a system prompt asks. Name the prompt's column with --prompt-field."
        )
    speakers, texts = pieces[::2], pieces[1::2]
    return [{"role": speaker, "content": text} for speaker, text in zip(speakers, texts, strict=True)]
