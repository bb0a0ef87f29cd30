"""Puts each image of a row into its message. In the text it leaves a mark, and the message lists it under IMAGES."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from trainloop.data.images.in_text import image_tags, placeholders, present_tags, replace_tags
from trainloop.data.images.sources import as_text, locate, names_an_image, source_in
from trainloop.data.io.files import Row
from trainloop.errors import BadRow

COLUMNS = ("image", "images")
IMAGES = "images"
MARK = "\U0010fffd"  # a character without a meaning
_PART_TYPES = ("image", "image_url", "input_image")
_PLACEHOLDER = re.compile(r"<image>\n?")  # as LLaVA's data has it
_IN_AN_ANSWER = "an assistant's message holds an image, which no model can write. Give it to the user."
_HOLDS_THE_MARK = "the text holds the character U+10FFFD, which stands for an image here. Remove it."


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type", "image" if "image" in part else None) in _PART_TYPES


def take_image_parts(content: Any, listed: Any) -> tuple[Any, list[Any]]:
    """The content with marks for its image parts, and what those name. Ollama has a message's images `listed` apart."""
    if listed:
        parts = content if isinstance(content, list) else [{"text": content}]
        content = [*({"image": image} for image in _as_list(listed)), *parts]
    if not isinstance(content, list):
        return content, []
    images = [source_in(part) for part in content if is_image_part(part)]
    return [{"text": MARK} if is_image_part(part) else part for part in content], images


def has_images(row: Row) -> bool:
    """In a column. Asking does not count as using it."""
    return any(names_an_image(_as_list(dict.get(row, name)), row) for name in COLUMNS)


def place_images(row: Row, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The column's images go to the parts that name none, or to each <image>, or else before the first question."""
    has_open_parts = any(image is None for message in messages for image in message.get(IMAGES, []))
    has_placeholders = any("<image>" in message["content"] for message in messages)
    waiting = []
    if has_open_parts or has_placeholders or has_images(row):
        waiting = [image for name in COLUMNS for image in _as_list(row.get(name))]
    if waiting and not has_open_parts:
        messages = _with_open_parts(messages, len(waiting), has_placeholders)
    places = sum(image is None for message in messages for image in message.get(IMAGES, []))
    if places != len(waiting):
        raise BadRow(f"the text has places for {places} images, and the row's column has {len(waiting)}. Match them.")

    placed = []
    for message in messages:
        if images := message.get(IMAGES):
            if message["role"] == "assistant":
                raise BadRow(_IN_AN_ANSWER)
            if message["content"].count(MARK) != len(images):
                raise BadRow(_HOLDS_THE_MARK)
            message = message | {IMAGES: [locate(waiting.pop(0) if each is None else each, row) for each in images]}
        placed.append(message)
    return placed


def _with_open_parts(messages: list[dict[str, Any]], count: int, has_placeholders: bool) -> list[dict[str, Any]]:
    if any(message.get(IMAGES) for message in messages):
        raise BadRow("the row has images both in its messages and in a column. Keep them in one place.")
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    opened = []
    for message in messages:
        content, places = _PLACEHOLDER.subn(MARK, message["content"])
        if message is first and not has_placeholders:
            content, places = MARK * count + content, count
        opened.append(message | {"content": content, IMAGES: [None] * places} if places else message)
    return opened


def with_tagged_images(message: dict[str, Any], row: Row) -> dict[str, Any]:
    """For a model that sees, <img>PATH</img> is that image."""
    content = message["content"]
    if message["role"] == "assistant":  # it may well write such a tag, for a file that is not here
        if present_tags(content, row):
            raise BadRow(_IN_AN_ANSWER)
        return message
    tags = image_tags(content, row)
    if not tags:
        return message
    if message.get(IMAGES):
        raise BadRow("a message has images both in <img> tags and in a column or part. Keep them in one place.")
    if MARK in content:
        raise BadRow(_HOLDS_THE_MARK)
    images = [locate(tag[1], row) for tag in tags]
    return message | {"content": replace_tags(content, tags, row, lambda image: MARK), IMAGES: images}


def refuse_empty_places(messages: list[dict[str, Any]], row: Row) -> None:
    """For a model that sees, once the row's images are placed. It would learn to answer without looking."""
    expects_images = any(name in row for name in COLUMNS)
    has_shown_one = False
    for message in messages:
        if message.get(IMAGES) or image_tags(message["content"], row):
            has_shown_one = True
        elif message["role"] in ("user", "tool"):
            for place in placeholders(message["content"], expects_images):
                if place == "<image>" or not has_shown_one:  # one such as <image 1> may refer back
                    raise BadRow(
                        f"the text has a place for an image, {place}, and the row has no image for it. Name one in "
                        "the column 'images', or remove the place. If it is meant as text, put it in `backticks`."
                    )


def _as_list(value: Any) -> list[Any]:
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
        return replace_tags(value, present_tags(value, row), row, lambda image: f"<img>{as_text(image)}</img>")

    def in_object(items: dict[str, Any]) -> dict[str, Any]:
        result = dict(items)
        for name, value in items.items():
            with suppress(BadRow, ValueError):  # it is no image, or one that the task does not read
                if name in COLUMNS and names_an_image(_as_list(value), row):
                    result[name] = [as_text(locate(image, row)) for image in _as_list(value)]
                else:
                    result[name] = moved(value)
        return result

    return in_object(cells)
