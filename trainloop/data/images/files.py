"""Reads an image's file, and gives one to an image that lies inside a data file, so that it can be read again."""

import hashlib
import uuid
from pathlib import Path

from trainloop.data.example import ImageRef
from trainloop.data.images.sources import ImageSource
from trainloop.errors import BadRow, TrainingError

MAX_BYTES = 2**28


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
