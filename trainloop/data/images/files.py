"""From what a row says of an image to the bytes of its file."""

import base64
import binascii
import hashlib
import io
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from trainloop.data.example import ImageRef
from trainloop.data.images.pixels import refuse_several_frames
from trainloop.data.rows import Row, WatchedRow
from trainloop.errors import BadRow, TrainingError, UsageError

ImageSource = Path | bytes

_SUFFIX = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|svg)(\?.*)?\s*$", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
# In a content part or a cell, as OpenAI, transformers and `datasets` write them.
_KEYS = ("bytes", "image", "image_url", "url", "path", "base64")
SOURCE_KEYS = (*_KEYS, "source")  # Anthropic has a url or base64 data in there

MAX_BYTES = 2**28


def names_an_image(value: Any, row: Row) -> bool:
    """A column called image may also hold other things, such as the name of a container's."""
    if isinstance(value, list):
        return any(names_an_image(item, row) for item in value)
    if isinstance(value, dict):
        return any(value.get(key) for key in _KEYS)
    if not isinstance(value, str):
        return isinstance(value, bytes) or _is_picture(value)
    if value.startswith("data:") or _URL.match(value) or _SUFFIX.search(value[-4096:]):
        return True
    return is_present(value, row)


def is_present(name: str, row: Row) -> bool:
    """Whether it is a data URI, or the path of a file that exists."""
    if name.startswith("data:"):
        return True
    with suppress(OSError, ValueError):
        return _path_of(name, row).is_file()
    return False


def source_in(part: dict[str, Any]) -> Any:
    """None for a part that only holds the place of an image in the row's column."""
    if isinstance(source := part.get("source"), dict):
        part = {"url": source.get("url") or source.get("file_id"), "base64": source.get("data")}
    key = next((key for key in _KEYS if part.get(key) is not None), None)
    if key == "base64" and isinstance(part[key], str) and not part[key].startswith("data:"):
        return f"data:;base64,{part[key]}"
    return part[key] if key else None


def locate(value: Any, row: Row) -> ImageSource:
    while isinstance(value, dict):
        value = source_in(value)
    if isinstance(value, bytes):
        return value
    if _is_picture(value):
        return _as_file(value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise BadRow(f"an image is given as {value!r:.40}. Give a file's path or a data URI.")
    value = value.strip()
    if value.startswith("data:"):
        return _from_data_uri(value)
    if _URL.match(value.removeprefix("file://")):
        raise BadRow(f"the image {value:.200} is remote, and is not fetched. Download it, and give its path.")
    path = _path_of(value, row)
    getattr(row, "files_named", []).append(path)
    return path


def as_text(source: ImageSource) -> str:
    """In a form that any file can hold, and that names the same image from any folder."""
    return str(source) if isinstance(source, Path) else f"data:;base64,{base64.b64encode(source).decode()}"


def _path_of(name: str, row: Row) -> Path:
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    folder = getattr(row, "folder", Path())
    return (folder / name.replace("\\", "/")).absolute()


def _from_data_uri(uri: str) -> bytes:
    header, _, content = uri.partition(",")
    with suppress(binascii.Error, ValueError):
        if header.endswith(";base64"):
            return base64.b64decode(content)
    raise BadRow("an image's data URI is damaged. Write it as data:image/png;base64, followed by the file in base64.")


def _is_picture(value: Any) -> bool:
    """Pillow is optional, so its class is not imported."""
    return hasattr(value, "getexif") and hasattr(value, "save")


def _as_file(picture: Any) -> bytes:
    refuse_several_frames(picture, "an image in the row")
    file = io.BytesIO()
    try:
        storable = picture.convert("RGB") if picture.mode in ("CMYK", "YCbCr") else picture
        storable.save(file, "PNG", compress_level=1, exif=picture.getexif())
    except (OSError, ValueError) as error:
        raise BadRow(f"an image cannot be read: {error}. Give it as 8-bit RGB.") from None
    return file.getvalue()


class ImageFolder:
    def __init__(self, name: str) -> None:
        self.path = Path(name).expanduser().absolute()
        if not self.path.is_dir():
            raise UsageError(f"--image-folder {name} is no folder. Give the one that the rows' paths start from.")

    def apply_to_row(self, row: Row) -> Row:
        watched = row if isinstance(row, WatchedRow) else WatchedRow(row)
        watched.folder = self.path
        return watched

    def apply_to_reader(self, reader: Any) -> None:
        """For rows that are read again without their task, as those that --test-size holds out are."""
        reader.folder_of = lambda file: self.path


# Reading. An image that lies inside a data file gets a file of its own, so that it can be read again.


def name_of(source: ImageSource) -> str:
    return f"the image {source}" if isinstance(source, Path) else "an image in the row"


def read(source: ImageSource) -> bytes:
    if isinstance(source, bytes):
        return source
    try:
        if not source.is_file():
            raise BadRow(
                f"there is no image file {source}. A relative path starts from --image-folder, "
                "or else from the data file's folder."
            )
        if source.stat().st_size > MAX_BYTES:
            raise BadRow(f"{name_of(source)} is larger than the limit of {MAX_BYTES >> 20} MiB. Scale it down.")
        return source.read_bytes()
    except (OSError, ValueError) as error:
        raise BadRow(f"cannot read {name_of(source):.300}: {getattr(error, 'strerror', error)}.") from None


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def keep(content: bytes, folder: Path) -> Path:
    """Under its digest. Several processes may do so at once."""
    file = folder / digest_of(content)
    if not (file.is_file() and file.read_bytes() == content):
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / uuid.uuid4().hex
        draft.write_bytes(content)
        draft.replace(file)
    return file


def read_again(image: ImageRef) -> bytes:
    try:
        content = read(Path(image.file))
    except BadRow as fault:
        raise TrainingError(f"Since the run began, {fault} Restore it, and go on with --resume.") from None
    if digest_of(content) != image.digest:
        raise TrainingError(f"{image.file} has changed since the run began. Restore it, and go on with --resume.")
    return content
