"""Decodes an image file into RGB, as a viewer shows it."""

import io
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from trainloop.errors import BadRow

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**26  # 8192 x 8192
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow hands some others to external programs
_DEPTHS = (8, 10, 12, 14, 16)  # the bits that scanners and cameras fill, of a file's 16
_BACKGROUNDS = (255, 0, 128)  # white, black and grey, in order of preference
_LEAST_CONTRAST = 32  # of 255
_MOST_HIDDEN = 0.05  # the share of an outline that may vanish in its background
_TIFF_SUBFILE_TYPE = 254  # its lowest bit marks a smaller copy of another page


def decode(content: bytes, name: str) -> "Image":
    from PIL import Image, ImageOps, UnidentifiedImageError

    too_large = BadRow(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(io.BytesIO(content), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:  # known from the header, before anything is unpacked
            raise too_large
        refuse_several_frames(picture, name)
        return _as_rgb(ImageOps.exif_transpose(picture), name)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadRow(f"{name} is damaged, or none of {', '.join(FORMATS)}. Save it as one of those.") from None
    except (BadRow, MemoryError):
        raise
    except Exception as error:  # each decoder fails in ways of its own
        raise BadRow(f"{name} is damaged or cut short: {error}. Copy or save it again.") from None


def refuse_several_frames(picture: Any, name: str) -> None:
    """A person would see all pages of a scan or frames of an animation, and the model only the first."""
    frames = getattr(picture, "n_frames", 1)
    if frames == 1 or picture.format == "MPO":  # a camera's JPEG, with a preview or a depth map that no viewer shows
        return
    if picture.format == "TIFF" and _has_one_page(picture):
        return
    raise BadRow(f"{name} has {frames} pages or frames. Save each one that matters as an image, and list those.")


def _has_one_page(tiff: Any) -> bool:
    """Its other frames may be thumbnails."""
    try:
        for frame in range(1, tiff.n_frames):
            tiff.seek(frame)
            if not tiff.tag_v2.get(_TIFF_SUBFILE_TYPE, 0) & 1:
                return False
        return True
    finally:
        tiff.seek(0)


def _as_rgb(picture: "Image", name: str) -> "Image":
    if picture.mode in ("I", "F"):
        raise BadRow(f"{name} holds 32-bit values, whose range is not known. Save it with 8 or 16 bits.")
    if picture.mode.startswith("I;16"):
        picture = _with_8_bits(picture)
    profile = picture.info.get("icc_profile")
    if picture.has_transparency_data:  # what is transparent is often stored as black
        picture = _on_a_background(picture.convert("RGBA"))
    if profile:
        picture = _in_srgb(picture, profile)
    return picture.convert("RGB")


def _with_8_bits(picture: "Image") -> "Image":
    """Pillow would turn all values above 255 white, and the top 8 of 16 bits would show a 12-bit scan as black."""
    from PIL import Image

    values = np.asarray(picture)
    brightest = int(values.max())
    depth = next(depth for depth in _DEPTHS if brightest < 2**depth)
    return Image.fromarray((values >> (depth - 8)).astype(np.uint8))


def _on_a_background(picture: "Image") -> "Image":
    """White, unless shapes would vanish in it, as white letters do."""
    from PIL import Image

    outline = _outline(np.asarray(picture)).astype(np.int16)
    colours, opacity = outline[:, :3], outline[:, 3]

    def hidden_share(grey: int) -> float:
        is_hidden = np.abs(colours - grey).max(axis=1) < _LEAST_CONTRAST
        return float(opacity[is_hidden].sum() / max(1, opacity.sum()))

    grey = min(_BACKGROUNDS, key=lambda grey: max(hidden_share(grey), _MOST_HIDDEN))  # the first, of equals
    background = Image.new("RGBA", picture.size, (grey, grey, grey))
    return Image.alpha_composite(background, picture).convert("RGB")


def _outline(pixels: np.ndarray) -> np.ndarray:
    """Of (height, width, 4) pixels, the visible ones that the background shines through or touches: (count, 4)."""
    opacity = pixels[..., 3]
    is_clear = np.pad(opacity < 255, 1)
    touches = is_clear[1:-1, 1:-1] | is_clear[:-2, 1:-1] | is_clear[2:, 1:-1] | is_clear[1:-1, :-2] | is_clear[1:-1, 2:]
    return pixels[touches & (opacity > 0)]


def _in_srgb(picture: "Image", profile: bytes) -> "Image":
    """Like a viewer, it passes over a colour profile that is damaged or does not fit."""
    from PIL import ImageCms

    try:
        source = ImageCms.getOpenProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return picture
        if picture.mode == "P":
            picture = picture.convert("RGB")
        return ImageCms.profileToProfile(picture, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or picture
    except ImageCms.PyCMSError:
        return picture
