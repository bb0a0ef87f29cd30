"""The checkpoints of one run: which there are, whether they are whole, and how one is removed."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainloop.checkpoint.atomic import ASIDE, free_name, publishing, remove_folder
from trainloop.checkpoint.format import MANIFEST, Damaged, read_manifest, verify_checkpoint

_OWN_FILE = re.compile(rf"({ASIDE})?{MANIFEST}|tensors(-\d{{5,}})+\.safetensors")


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __getitem__(self, step: int) -> Path:
        return self.path / f"step-{step:06d}"

    def steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.path.glob("step-*"))
        return sorted(int(match[1]) for match in found if match)

    def fault_in(self, step: int, rank: int = 0, world_size: int = 1) -> str | None:
        """In this rank's part of it."""
        try:
            saved_step = verify_checkpoint(self[step], rank, world_size)["state"]["step"]
        except Damaged as fault:
            return str(fault)
        return None if saved_step == step else f"it is that of step {saved_step}, under another name"

    @contextmanager
    def part_of(self, step: int, rank: int) -> Iterator[Path]:
        """A folder with links to the files that this rank wrote, for it to upload."""
        names = [MANIFEST] if rank == 0 else []
        names += [path.name for path in self[step].glob(f"tensors-{rank:05d}-*")]
        with tempfile.TemporaryDirectory() as part:
            for name in names:
                Path(part, name).symlink_to((self[step] / name).absolute())
            yield Path(part)

    def adopt(self, source: Path) -> None:
        """Copy in a checkpoint that was kept elsewhere."""
        with publishing(self[read_manifest(source)["state"]["step"]]) as draft:
            shutil.copytree(source, draft, dirs_exist_ok=True)

    def set_aside_as_damaged(self, step: int) -> None:
        self[step].rename(free_name(self.path / f"damaged-{self[step].name}"))

    def remove(self, step: int) -> None:
        """What the user has put in its place or into it stays, under another name."""
        folder = self[step]
        is_folder = folder.is_dir() and not folder.is_symlink()
        if is_folder and all(_OWN_FILE.fullmatch(path.name) for path in folder.iterdir()):
            remove_folder(folder)
        elif folder.exists() or folder.is_symlink():
            kept = folder.rename(free_name(self.path / f"yours-from-{folder.name}"))
            if is_folder:
                for path in [path for path in kept.iterdir() if _OWN_FILE.fullmatch(path.name)]:
                    path.unlink()
