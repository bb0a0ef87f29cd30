"""Puts each image of a row into its turn, shows it to the chat template, and finds it again among the tokens."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from trainloop.data.example import ImageRef, Tokens
from trainloop.data.images.files import ImageSource, as_text, is_present, locate, names_an_image, source_in
from trainloop.data.rows import Row
from trainloop.data.text.conversation import Image, Part, Text, Turn
from trainloop.errors import BadRow

COLUMNS = ("image", "images")
_PART_TYPES = ("image", "image_url", "input_image")
_PLACEHOLDER = re.compile(r"<image>\n?")  # as LLaVA's data has it
_IN_AN_ANSWER = "an assistant's message holds an image, which no model can write. Give it to the user."

_TAG = re.compile(r"<img>([^<>\n]+)</img>")  # as Qwen-VL's data has it
_PLACE = re.compile(r"<image([ _]?\d+)?>|<\|image(_\d+|_pad)?\|>|<start_of_image>|<ImageHere>")
MARKDOWN_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
_CALLED_MARKUP = re.compile(r"[\"'”]| (tag|token|element|placeholder|syntax|markup)s?\b")  # follows it directly


# In columns and parts


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type", "image" if "image" in part else None) in _PART_TYPES


def has_images(row: Row) -> bool:
    """In a column. Asking does not count as using it."""
    return any(names_an_image(as_list(dict.get(row, name)), row) for name in COLUMNS)


def place_images(row: Row, turns: list[Turn]) -> list[Turn]:
    """The column's images go to the parts that name none, or to each <image>, or else before the first question."""
    in_turns = [image for turn in turns for image in turn.images]
    has_open_parts = any(image is None for image in in_turns)
    has_placeholders = any("<image>" in turn.text for turn in turns)
    waiting = []
    if has_open_parts or has_placeholders or has_images(row):
        waiting = [image for name in COLUMNS for image in as_list(row.get(name))]
    if waiting and not has_open_parts:
        if in_turns:
            raise BadRow("the row has images both in its messages and in a column. Keep them in one place.")
        turns = list(map(_with_places, turns)) if has_placeholders else _with_leading_places(turns, len(waiting))
    places = sum(image is None for turn in turns for image in turn.images)
    if places != len(waiting):
        raise BadRow(f"the text has places for {places} images, and the row's column has {len(waiting)}. Match them.")
    if any(turn.images and turn.role == "assistant" for turn in turns):
        raise BadRow(_IN_AN_ANSWER)

    def located(part: Part) -> Part:
        if not isinstance(part, Image):
            return part
        return Image(locate(waiting.pop(0) if part.source is None else part.source, row))

    return [turn.with_parts(*map(located, turn.parts)) if turn.images else turn for turn in turns]


def _with_places(turn: Turn) -> Turn:
    return _with_images(turn, [(found, None) for found in _PLACEHOLDER.finditer(turn.text)])


def _with_leading_places(turns: list[Turn], count: int) -> list[Turn]:
    first = next((turn for turn in turns if turn.role == "user"), turns[0])
    return [turn.with_parts(*[Image(None)] * count, *turn.parts) if turn is first else turn for turn in turns]


def _with_images(turn: Turn, places: list[tuple[re.Match[str], Any]]) -> Turn:
    """Each image takes the place of a match in the turn's text."""
    if not places:
        return turn
    parts: list[Part] = []
    end = 0
    for found, image in places:
        parts += [Text(turn.text[end : found.start()]), Image(image)]
        end = found.end()
    return turn.with_parts(*parts, turn.text[end:])


def with_tagged_images(turn: Turn, row: Row) -> Turn:
    """For a vision-language model, <img>PATH</img> is that image."""
    if turn.role == "assistant":  # it may well write such a tag, for a file that is not here
        if present_tags(turn.text, row):
            raise BadRow(_IN_AN_ANSWER)
        return turn
    tags = image_tags(turn.text, row)
    if tags and turn.images:
        raise BadRow("a message has images both in <img> tags and in a column or part. Keep them in one place.")
    return _with_images(turn, [(tag, locate(tag[1], row)) for tag in tags])


def refuse_empty_places(turns: list[Turn], row: Row) -> None:
    """For a vision-language model, once the row's images are placed. It would learn to answer without looking."""
    expects_images = any(name in row for name in COLUMNS)
    has_shown_one = False
    for turn in turns:
        if turn.images or image_tags(turn.text, row):
            has_shown_one = True
        elif turn.role in ("user", "tool"):
            for place in _placeholders(turn.text, expects_images):
                if place == "<image>" or not has_shown_one:  # one such as <image 1> may refer back
                    raise BadRow(
                        f"the text has a place for an image, {place}, and the row has no image for it. Name one in "
                        "the column 'images', or remove the place. If it is meant as text, put it in `backticks`."
                    )


def as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith("["):  # a list in a cell, as JSON or pandas writes it
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    if isinstance(value, list):
        return value
    return [] if value is None or (isinstance(value, str) and not value.strip()) else [value]


def from_any_folder(row: Row, cells: dict[str, Any]) -> dict[str, Any]:
    """The row's `cells`, for a file that lies elsewhere."""

    def moved(value: Any) -> Any:
        if is_image_part(value) and source_in(value) is not None:
            return {"type": "image", "image": as_text(locate(value, row))}
        if isinstance(value, list):
            return list(map(moved, value))
        if isinstance(value, dict):
            return in_object(value)
        if not isinstance(value, str):
            return value
        if value.lstrip().startswith("[{") and ('"image' in value or "<img>" in value):  # messages in a cell
            return json.dumps(moved(json.loads(value)), ensure_ascii=False)
        for tag in reversed(present_tags(value, row)):
            value = value[: tag.start(1)] + as_text(locate(tag[1], row)) + value[tag.end(1) :]
        return value

    def in_object(items: dict[str, Any]) -> dict[str, Any]:
        result = dict(items)
        for name, value in items.items():
            with suppress(BadRow, ValueError):  # it is no image, or one that the task does not read
                if name in COLUMNS and names_an_image(as_list(value), row):
                    result[name] = [as_text(locate(image, row)) for image in as_list(value)]
                else:
                    result[name] = moved(value)
        return result

    return in_object(cells)


# In text, as <img>a.png</img>. Text that merely talks about such markup, as a question about HTML does, stays text.


def _outside_talk(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """The matches that are neither in code, nor quoted, nor called a tag."""
    if not pattern.search(text):
        return
    without_code = MARKDOWN_CODE.sub(lambda code: "`" * len(code[0]), text)
    for found in pattern.finditer(without_code):
        if not _CALLED_MARKUP.match(text, found.end()):
            yield found


def image_tags(text: str, row: Row) -> list[re.Match[str]]:
    """Those that name an image, which may be missing or remote."""
    return [tag for tag in _outside_talk(_TAG, text) if names_an_image(tag[1].strip(), row)]


def present_tags(text: str, row: Row) -> list[re.Match[str]]:
    """Those whose image is at hand."""
    return [tag for tag in image_tags(text, row) if is_present(tag[1].strip(), row)]


def _placeholders(text: str, expects_images: bool) -> list[str]:
    """Within a line, a placeholder may be the sentence's subject. It counts there only if images are expected."""
    if "</image>" in text:  # an element of XML
        return []
    found = []
    for place in _outside_talk(_PLACE, text):
        before = text[: place.start()].rpartition("\n")[2]
        after = text[place.end() :].partition("\n")[0]
        if expects_images or not before.strip() or not after.strip():
            found.append(place[0])
    return found


# Among the tokens


@dataclass(frozen=True)
class PreparedImage:
    ref: ImageRef
    text: str  # the tokens that stand for it, spelled out
    count: int  # how many of those the image's features replace


class Processor(Protocol):
    """What encoding needs of a model's processor."""

    token_id: int  # the token that the image's features replace

    @property
    def placeholder(self) -> str:
        """What a template writes for an image."""

    def prepare_image(self, source: ImageSource) -> PreparedImage: ...


def images_in(turns: list[Turn]) -> list[PreparedImage]:
    return [image for turn in turns for image in turn.images]


def spell_out(text: str, images: list[PreparedImage], placeholder: str) -> str:
    """As the processor does with a rendered chat."""
    first, *others = text.split(placeholder)
    if len(others) != len(images):
        raise BadRow(
            f"the chat template writes {placeholder} {len(others)} times for {len(images)} images. "
            "Give a template that shows each image with --chat-template."
        )
    return first + "".join(image.text + after for image, after in zip(images, others, strict=True))


def with_images(tokens: Tokens, images: list[PreparedImage], token_id: int) -> Tokens:
    places = [index for index, token in enumerate(tokens.ids) if token == token_id]
    if len(places) != sum(image.count for image in images):
        raise BadRow("the text spells the model's image token, for which there is no image. Remove it.")
    refs, done = [], 0
    for image in images:
        refs.append(replace(image.ref, start=places[done], stop=places[done + image.count - 1] + 1))
        done += image.count
    return replace(tokens, images=tuple(refs))
