"""Shows a chat's images to its template, and finds them again among its tokens."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from trainloop.data.example import ImageRef, Tokens
from trainloop.data.images.in_rows import IMAGES, MARK
from trainloop.data.images.sources import ImageSource
from trainloop.errors import BadRow

Message = dict[str, Any]


@dataclass(frozen=True)
class SeenImage:
    ref: ImageRef
    text: str  # the tokens that stand for it, spelled out
    count: int  # how many of those the image's features replace


class Eyes(Protocol):
    """What encoding needs of a model's processor."""

    token_id: int  # the token that the image's features replace

    @property
    def placeholder(self) -> str:
        """What a template writes for an image."""

    def see(self, source: ImageSource) -> SeenImage: ...


def with_parts(message: Message) -> Message:
    """Its content as a list, which is how templates take images."""
    texts = message["content"].split(MARK) if message.get(IMAGES) else [message["content"]]
    parts: list[dict[str, str]] = []
    for index, text in enumerate(texts):
        if index:
            parts.append({"type": "image"})
        if text or len(texts) == 1:
            parts.append({"type": "text", "text": text})
    return {key: value for key, value in message.items() if key != IMAGES} | {"content": parts}


def images_in(messages: list[Message]) -> list[SeenImage]:
    return [image for message in messages for image in message.get(IMAGES, [])]


def spell_out(text: str, images: list[SeenImage], placeholder: str) -> str:
    """As the processor does with a rendered chat."""
    first, *others = text.split(placeholder)
    if len(others) != len(images):
        raise BadRow(
            f"the chat template writes {placeholder} {len(others)} times for {len(images)} images. "
            "Give a template that shows each image with --chat-template."
        )
    return first + "".join(image.text + after for image, after in zip(images, others, strict=True))


def with_images(tokens: Tokens, images: list[SeenImage], token_id: int) -> Tokens:
    places = [index for index, token in enumerate(tokens.ids) if token == token_id]
    if len(places) != sum(image.count for image in images):
        raise BadRow("the text spells the model's image token, for which there is no image. Remove it.")
    refs, done = [], 0
    for image in images:
        refs.append(replace(image.ref, start=places[done], stop=places[done + image.count - 1] + 1))
        done += image.count
    return replace(tokens, images=tuple(refs))
