"""The texts of translation's prompt formats, for training and for generating alike."""

from typing import Any

from trainloop.data.rows import Row, text_field
from trainloop.errors import BadRow

MARKERS = SOURCE, LANGUAGE, REQUEST, TARGET = [f"<|reserved_special_token_{number}|>" for number in range(12, 16)]
MARKER_FORMATS = ("smugri_mt", "smugri_lid")
PARALLEL_TASKS = ("translate", "approx-translate")
COLUMNS = ("task", "src_segm", "src_lang", "tgt_segm", "tgt_lang", "text", "instruction", "input", "output")
LONGEST_LANGUAGE_NAME = 24  # tokens
# Stanford Alpaca's own wording, which models tuned on that format expect.
_ALPACA = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request."
    "\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
)


def field(row: Row, name: str, *, optional: bool = False) -> str:
    """An optional one that is missing, null or blank comes back empty."""
    text = "" if optional and row.get(name) is None else text_field(row, name, may_be_empty=optional)
    if marker := next((marker for marker in MARKERS if marker in text), None):
        raise BadRow(f"{name!r} holds the marker {marker}, which the format reserves. Remove it.")
    return text if text.strip() else ""


def identification_prompt(text: str) -> str:
    return f"{SOURCE}{text}{LANGUAGE}"


def translation_prompt(text: str, source_language: str, target_language: str, task: str = "translate") -> str:
    return f"{identification_prompt(text)}{source_language}{REQUEST}{task} to {target_language}{TARGET}"


def alpaca_prompt(row: Row) -> str:
    return _ALPACA.format(instruction=field(row, "instruction"), input=field(row, "input", optional=True))


def marker_stops(tokenizer: Any) -> list[int]:
    return [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(REQUEST)]
