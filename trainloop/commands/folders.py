"""The folder that a command writes its result into."""

from pathlib import Path

from trainloop.errors import UsageError


def unused_folder(name: str) -> Path:
    target = Path(name).expanduser().resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UsageError(f"{target} is not empty. Choose a new --output-dir.")
    return target
