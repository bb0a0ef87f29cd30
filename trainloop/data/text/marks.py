"""The marks with which other tools say "do not learn this", on a row, on a message or on part of one."""

from collections.abc import Collection
from typing import Any

from trainloop.data.io.files import Row
from trainloop.data.io.json_rows import parse_json
from trainloop.data.text.spans import Span
from trainloop.errors import BadRow, DropRow

# For each, the value that means "learn this".
_MARKS = {"masked": False, "mask": False} | dict.fromkeys(
    ("train", "training", "trainable", "weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
    True,
)
VERDICTS = ("label", "kto_tag")  # marks only if they are true or false; they may also hold a class or a rating
_DETAILS = ("train_detail", "training_detail", "train_details")


def as_switch(value: Any) -> bool | None:
    """A table has every cell as text."""
    if isinstance(value, str):
        return {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}.get(
            value.strip().lower()
        )
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def _is_verdict(value: Any) -> bool:
    return isinstance(value, bool) or (isinstance(value, str) and value.strip().lower() in ("true", "false"))


def drop_if_unwanted(row: Row, has_answer: bool = True, other_uses: Collection[str] = ()) -> None:
    """`other_uses` are the columns that hold the row's text. A value that is no mark leaves its column unused."""
    for name in (*_MARKS, *VERDICTS):
        value = dict.get(row, name)  # without counting as a use
        if name in other_uses or as_switch(value) is None:
            continue
        if name in VERDICTS and not (has_answer and _is_verdict(value)):
            continue
        if as_switch(row[name]) != _MARKS.get(name, True):
            raise DropRow(
                f"the column {name!r} marks it as not to be learned; rename a column that means something else"
            )


def take_message_marks(item: dict[str, Any]) -> bool:
    """Removes them from the message, and returns whether it is to be learned."""
    wanted = True
    for name in (*_MARKS, *VERDICTS):
        value = item.get(name)
        if value is None or (name in VERDICTS and as_switch(value) is None):
            continue
        switch = as_switch(item.pop(name))
        if switch is None:
            raise BadRow(f"{name} is {value!r}, and a message has no weight. Write true or false, or 1 or 0.")
        wanted = wanted and switch == _MARKS.get(name, True)
    return wanted


def take_scored_parts(item: dict[str, Any], content: Any, length: int) -> list[Span] | None:
    """The characters of the content that are to be learned. None if the message does not mark parts."""
    for name in _DETAILS:
        if details := item.pop(name, None):
            return _from_offsets(parse_json(details) if isinstance(details, str) else details, name, length)
    if not isinstance(content, list):
        return None
    wanted = [take_message_marks(dict(part)) for part in content]
    if all(wanted):
        return None
    spans, start = [], 0
    for part, is_wanted in zip(content, wanted, strict=True):
        if is_wanted:
            spans.append((start, start + len(part["text"])))
        start += len(part["text"])
    return spans


def _from_offsets(details: Any, name: str, length: int) -> list[Span]:
    """As Axolotl writes them, with the last character included."""

    def is_valid(detail: Any) -> bool:
        if not isinstance(detail, dict) or as_switch(detail.get("train")) is None:
            return False
        first, last = detail.get("begin_offset"), detail.get("end_offset")
        return isinstance(first, int) and isinstance(last, int) and 0 <= first <= last and first < length

    if not isinstance(details, list) or not all(map(is_valid, details)):
        raise BadRow(
            f'{name} must look like [{{"begin_offset": 0, "end_offset": 4, "train": false}}], within the content.'
        )
    wanted = [detail for detail in details if as_switch(detail["train"])]
    return [(detail["begin_offset"], min(detail["end_offset"] + 1, length)) for detail in wanted]
