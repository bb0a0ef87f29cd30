"""The checkpoints of one run: which there are, which to resume, and how one is removed."""

import logging
import re
import shutil
from pathlib import Path

from trainloop.checkpoint.atomic import ASIDE, free_name, publishing, remove_folder
from trainloop.checkpoint.format import MANIFEST, Damaged, Manifest, read_manifest, verify_checkpoint
from trainloop.errors import UsageError, abridge

logger = logging.getLogger(__name__)

_OWN_FILE = re.compile(rf"({ASIDE})?{MANIFEST}|tensors-\d{{5,}}\.safetensors")


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __getitem__(self, step: int) -> Path:
        return self.path / f"step-{step:06d}"

    def steps(self) -> list[int]:
        found = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.path.glob("step-*"))
        return sorted(int(match[1]) for match in found if match)

    def newest_whole(self) -> Manifest | None:
        """None only if no checkpoint was ever published."""
        faults = []
        for step in reversed(self.steps()):
            try:
                return self._verified(step)
            except Damaged as fault:
                faults.append(f"{self[step].name}: {fault}")
                logger.warning("The checkpoint %s is damaged: %s. Trying the one before.", self[step], fault)
        if faults:
            raise UsageError(
                f"Every checkpoint in {self.path} is damaged ({abridge(faults, separator='; ')}). "
                "Restore one from a backup, or start from step 0 with --overwrite instead of --resume."
            )
        return None

    def fault_in(self, step: int) -> str | None:
        try:
            self._verified(step)
        except Damaged as fault:
            return str(fault)
        return None

    def _verified(self, step: int) -> Manifest:
        manifest = verify_checkpoint(self[step])
        if manifest["state"]["step"] != step:
            raise Damaged(f"it is that of step {manifest['state']['step']}, under another name")
        return manifest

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
