"""The model's own processor, one image at a time: which tokens stand for an image, and which tensors go with them."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from trainloop import compat
from trainloop.data.example import ImageRef
from trainloop.data.images import files
from trainloop.data.images.files import ImageSource
from trainloop.data.images.in_chats import PreparedImage
from trainloop.data.images.pixels import decode
from trainloop.errors import BadRow, UsageError, describe, suggest
from trainloop.models.loading import Source
from trainloop.models.saving import copy_processor

Pixels = dict[str, Tensor]  # the model's arguments for some images

_INSTALL = "Install what images need with: pip install 'trainloop[vision]'"


class ImageProcessor:
    """It is loaded at the first image, so that a run on text needs no image library."""

    def __init__(self, source: Source, options: dict[str, Any] | None, cache: Path) -> None:
        """Images that lie inside a data file get a file of their own under `cache`."""
        self.source = source
        self.options = options or {}
        self.token_id: int = getattr(source.config, "image_token_id", -1)
        self._folder = cache / "images"
        self._spelling = lru_cache(maxsize=4096)(self._spelling_for)
        self._size = lru_cache(maxsize=4)(lambda content, name: decode(content, name).size)

    @cached_property
    def processor(self) -> Any:
        if find_spec("PIL") is None:
            raise UsageError(_INSTALL)
        loader: Any = transformers.AutoProcessor
        if type(self.source.config) in transformers.PROCESSOR_MAPPING:
            loader = compat.without_video(transformers.PROCESSOR_MAPPING[type(self.source.config)])
        # Pillow's resizing and torchvision's differ a little, and a run must not depend on which is installed.
        processor = self.source.load_part(loader, "processor", backend="pil", **self.options)
        if not getattr(processor, "image_token", None) or self.token_id < 0:
            raise UsageError(f"{self.source.name} does not place images among its tokens, so it cannot be shown any.")
        known = [*vars(processor), *vars(processor.image_processor), *self._image_options(processor)]
        if unknown := [name for name in self.options if name not in known]:
            raise UsageError(f"--processor-kwargs: this processor has no {unknown[0]!r}.{suggest(unknown[0], known)}")
        return processor

    @property
    def placeholder(self) -> str:
        return str(self.processor.image_token)

    def prepare_image(self, source: ImageSource) -> PreparedImage:
        """The whole image is decoded, so that a damaged one is found before training."""
        self.processor  # noqa: B018 (its faults come before any row's)
        content, name = files.read(source), files.name_of(source)
        text, count = self._spelling(self._size(content, name))
        file = source if isinstance(source, Path) else files.keep(content, self._folder)
        return PreparedImage(ImageRef(str(file), files.digest_of(content)), text, count)

    def _spelling_for(self, size: tuple[int, int]) -> tuple[str, int]:
        from PIL import Image

        try:
            encoded = self.encode(self.placeholder, [Image.new("RGB", size)], return_text_replacement_offsets=True)
        except ValueError as error:
            reason = describe(error).splitlines()[0]
            raise BadRow(f"the model's processor refuses an image of {size[0]} x {size[1]} pixels: {reason}.") from None
        if not encoded.get("text_replacement_offsets"):
            raise UsageError(f"The processor of {self.source.name} does not say which tokens stand for an image.")
        ((replaced,),) = encoded["text_replacement_offsets"]
        return replaced["replacement"], list(encoded["input_ids"][0]).count(self.token_id)

    def encode(self, text: str, pictures: list[Any], **options: Any) -> Any:
        """What the processor itself makes of one row. Some overrule their saved settings unless given them again."""
        own = {name: value for name, value in self.options.items() if name in self._image_options(self.processor)}
        return self.processor(text=[text], images=[pictures], add_special_tokens=False, **own, **options)

    @staticmethod
    def _image_options(processor: Any) -> list[str]:
        return list(getattr(processor.image_processor.valid_kwargs, "__annotations__", {}))

    # For the model

    def pixels(self, image: ImageRef) -> Pixels:
        return self.pixels_of(decode(files.read_again(image), image.file))

    def pixels_of(self, picture: Any) -> Pixels:
        encoded = self.encode(self.placeholder, [picture], return_tensors="pt")
        return {name: value for name, value in encoded.items() if not _is_for_tokens(name)}

    def inputs(self, ids: Tensor, pixels: Sequence[Pixels]) -> Pixels:
        """What a forward on these ids needs besides them. `pixels` are those of their images, in order."""
        if not pixels:
            return {}
        inputs = {name: _joined([each[name] for each in pixels]) for name in pixels[0]}
        return inputs | dict.fromkeys(self._type_names, (ids == self.token_id).long())

    @cached_property
    def _type_names(self) -> list[str]:
        """Gemma and Qwen are told which tokens are an image's."""
        return [name for name in self.encode(self.placeholder, [self.blank]) if name.endswith("token_type_ids")]

    @cached_property
    def blank(self) -> Any:
        from PIL import Image

        return Image.new("RGB", (64, 64), "white")

    @cached_property
    def blank_row(self) -> tuple[list[int], Pixels]:
        return list(self.encode(self.placeholder, [self.blank])["input_ids"][0]), self.pixels_of(self.blank)

    def save(self, folder: Path) -> None:
        copy_processor(self.source, folder)
        if self.options:
            self.processor.to_json_file(folder / "processor_config.json")


def _is_for_tokens(name: str) -> bool:
    return name in ("input_ids", "attention_mask") or name.endswith("token_type_ids")


def _joined(tensors: list[Tensor]) -> Tensor:
    """Along their first dimension. Where images differ in their number of tiles, processors pad with zeros."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    padded = []
    for tensor in tensors:
        missing = [size - own for size, own in zip(shape, tensor.shape[1:], strict=True)]
        padded.append(torch.nn.functional.pad(tensor, [side for gap in reversed(missing) for side in (0, gap)]))
    return torch.cat(padded)
