"""One writer at a time for an output folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from trainloop.errors import UsageError

LOCK = ".lock"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when its process dies, however it dies."""
    if (folder / LOCK).is_symlink():
        raise UsageError(f"{folder / LOCK} is a symbolic link, and trainloop writes through none. Remove the link.")
    lock = FileLock(folder / LOCK, timeout=1)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another run is writing to {folder}. Stop it, or choose another --output-dir.") from None
    except OSError as error:
        raise UsageError(f"Cannot use --output-dir {folder}: {error.strerror}. Choose another.") from None
    try:
        yield
    finally:
        lock.release()
