"""The marks that say "do not learn this", on a row, on a message or on part of one."""

from collections.abc import Collection
from typing import Any

from trainloop.data.io.json_rows import parse_json
from trainloop.data.rows import Row
from trainloop.data.text.conversation import Span
from trainloop.errors import BadRow, DropRow

VERDICTS = ("label", "kto_tag")  # marks only if they are true or false; they may also hold a class or a rating
# Other tools' marks on a message, each with the value that means "learn this".
_MARKS = {"masked": False, "mask": False} | dict.fromkeys(
    ("train", "training", "trainable", "weight", "loss", "loss_mask", "step_loss_mask", "loss_weight", "loss_scale"),
    True,
)
_SWITCHES = {"true": True, "false": False, "1": True, "0": False, "1.0": True, "0.0": False}
_DETAILS = ("train_detail", "training_detail", "train_details")


def as_switch(value: Any) -> bool | None:
    """A table has every cell as text."""
    if isinstance(value, str):
        return _SWITCHES.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def drop_if_unwanted(row: Row, has_answer: bool = True, other_uses: Collection[str] = ()) -> None:
    """`other_uses` are the columns that hold the row's text. A value that is no mark leaves its column unused."""
    for name in ("train", *VERDICTS) if has_answer else ("train",):
        value = dict.get(row, name)  # without counting as a use
        if name in other_uses or as_switch(value) is None:
            continue
        if name in VERDICTS and str(value).strip().lower() not in ("true", "false"):
            continue
        if not as_switch(row[name]):
            raise DropRow(
                f"the column {name!r} marks it as not to be learned; rename a column that means something else"
            )


def take_marks(item: dict[str, Any], path: str) -> bool:
    """Removes them from a message or a part, and returns whether that is to be learned."""
    wanted = True
    for name in list(item):
        switch = as_switch(item[name]) if name in _MARKS or name in VERDICTS else None
        if switch is not None:
            del item[name]
            wanted = wanted and switch == _MARKS.get(name, True)
        elif name in _MARKS:
            raise BadRow(f"{path}.{name} is {item[name]!r}, and a message has no weight. Write true or false.")
    return wanted


def take_scored_spans(message: dict[str, Any], path: str, length: int) -> tuple[Span, ...] | None:
    """The characters to learn, as Axolotl lists them, with the last one included. None if there is no such list."""
    name = next((name for name in _DETAILS if message.get(name)), None)
    if name is None:
        return None
    details = message.pop(name)
    if isinstance(details, str):
        details = parse_json(details)

    def is_valid(detail: Any) -> bool:
        if not isinstance(detail, dict) or as_switch(detail.get("train")) is None:
            return False
        first, last = detail.get("begin_offset"), detail.get("end_offset")
        return isinstance(first, int) and isinstance(last, int) and 0 <= first <= last and first < length

    if not isinstance(details, list) or not all(map(is_valid, details)):
        example = '[{"begin_offset": 0, "end_offset": 4, "train": false}]'
        raise BadRow(f"{path}.{name} must look like {example}, within the content.")
    wanted = [detail for detail in details if as_switch(detail["train"])]
    return tuple((detail["begin_offset"], min(detail["end_offset"] + 1, length)) for detail in wanted)
