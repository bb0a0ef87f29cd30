"""Decodes an image file into RGB, as a viewer shows it."""

import io
import warnings
from typing import TYPE_CHECKING

import numpy as np

from trainloop.errors import BadRow

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**26  # 8192 x 8192
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow hands some others to external programs


def decode(content: bytes, name: str) -> "Image":
    """Of an animation, the first frame."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = BadRow(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(io.BytesIO(content), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:  # known from the header, before anything is unpacked
            raise too_large
        return _as_rgb(ImageOps.exif_transpose(picture), name)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadRow(f"{name} is damaged, or none of {', '.join(FORMATS)}. Save it as one of those.") from None
    except (BadRow, MemoryError):
        raise
    except Exception as error:  # each decoder fails in ways of its own
        raise BadRow(f"{name} is damaged or cut short: {error}. Copy or save it again.") from None


def _as_rgb(picture: "Image", name: str) -> "Image":
    from PIL import Image

    if picture.mode in ("I", "F"):
        raise BadRow(f"{name} holds 32-bit values, whose range is not known. Save it with 8 or 16 bits.")
    if picture.mode.startswith("I;16"):  # Pillow would turn all values above 255 white
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:  # what is transparent is often stored as black
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
