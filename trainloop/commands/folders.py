"""The folder or the page that a command writes its result into."""

from pathlib import Path

from trainloop.errors import UsageError


def unused_folder(name: str) -> Path:
    target = Path(name).expanduser().resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UsageError(f"{target} is not empty. Choose a new --output-dir.")
    return target


def check_page(target: Path) -> Path:
    if target.is_symlink() and not target.is_char_device() and not target.is_fifo():
        raise UsageError(f"{target} is a symbolic link, and trainloop writes through none. Choose another --output.")
    if not target.parent.is_dir():
        raise UsageError(f"Cannot write {target}: there is no folder {target.parent}. Choose another --output.")
    return target


def write_page(target: Path, page: str) -> None:
    try:
        target.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from None
