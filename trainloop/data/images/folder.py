"""Has relative paths of images start from --image-folder, instead of their data file's folder."""

from pathlib import Path
from typing import Any

from trainloop.data.columns import WatchedRow
from trainloop.data.io.files import Row
from trainloop.errors import UsageError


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
