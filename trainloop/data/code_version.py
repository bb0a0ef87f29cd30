"""Identifies the code of a task, for the token cache's key and for a resume."""

import hashlib
import inspect
import pkgutil
import re
import sys
import sysconfig
import uuid
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import version
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

_PACKAGE = Path(__file__).parent.parent.resolve()
_FOLDER = "folder"
_LIBRARIES = ("transformers", "tokenizers", "jinja2")


def code_version(task_class: type) -> str:
    """Covers trainloop, the tokenising libraries, and a user's task with the modules of theirs that it imports."""
    digest = hashlib.sha256(_trainloop_version())
    classes = [
        kind for kind in task_class.__mro__ if kind.__module__.partition(".")[0] not in ("builtins", "abc", "torch")
    ]
    try:
        files = {Path(inspect.getfile(kind)).resolve() for kind in classes}
        for file in sorted(file for file in files if not file.is_relative_to(_PACKAGE)):
            for imported in _with_imports(file):
                digest.update(uuid.uuid4().bytes if _may_be_outdated(imported) else imported.read_bytes())
    except Exception:  # not all of the code can be found, as in a notebook, so it may have changed
        return uuid.uuid4().hex
    return digest.hexdigest()


def class_fingerprint(task_class: type) -> str | None:
    """Of the user's classes behind a task, whatever they are called. None if there are none, or no source."""
    libraries = ("builtins", "abc", "torch", "trainloop")
    classes = [kind for kind in task_class.__mro__ if kind.__module__.partition(".")[0] not in libraries]
    try:
        source = "".join(map(inspect.getsource, classes))
    except (OSError, TypeError):
        return None
    for kind in classes:
        source = re.sub(rf"\b{kind.__name__}\b", "", source)
    return hashlib.sha256(source.encode()).hexdigest() if classes else None


@cache
def _trainloop_version() -> bytes:
    digest = hashlib.sha256(repr([version(name) for name in _LIBRARIES]).encode())
    for file in sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.jinja")]):
        digest.update(file.read_bytes())
    return digest.digest()


def _may_be_outdated(file: Path) -> bool:
    """Whether Python has imported it, and it was edited while this process ran, as happens in a notebook."""
    if file.stat().st_mtime < psutil.Process().create_time() + 1:  # that time is known to a second
        return False
    specs = (vars(module).get("__spec__") for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    return any(spec and spec.origin == str(file) for spec in specs)


class _Finder(ModuleFinder):
    def find_module(self, name: str, path: Any, parent: Any = None) -> Any:
        """The standard one fails on a folder without an __init__.py, such as a tracker's wandb/."""
        spec = PathFinder.find_spec(name, path or self.path)
        if spec and spec.origin is None:
            return None, next(iter(spec.submodule_search_locations or [])), ("", "", _FOLDER)
        return super().find_module(name, path, parent)

    def load_module(self, fqname: str, fp: Any, pathname: str, file_info: tuple[str, str, Any]) -> Any:
        if file_info[2] != _FOLDER:
            return super().load_module(fqname, fp, pathname, file_info)
        module = self.add_module(fqname)
        vars(module)["__path__"] = [pathname]
        return module


def _with_imports(file: Path) -> list[Path]:
    """Found without importing them, so also the modules that are imported only while a row is encoded."""
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    names = file.relative_to(root).with_suffix("").parts
    libraries = {module.name for module in pkgutil.iter_modules([str(root)])} if _holds_libraries(root) else set()
    folders = [str(root), *(folder for folder in sys.path if not _holds_libraries(Path(folder).resolve()))]
    finder = _Finder(folders, excludes=["trainloop", *libraries - {names[0]}])
    if len(names) > 1:
        finder.import_hook(".".join(names))
    else:
        finder.run_script(str(file))  # whose name may be no module's, such as my.task.py
    return sorted(Path(found) for module in finder.modules.values() if (found := vars(module)["__file__"]))


def _holds_libraries(folder: Path) -> bool:
    is_standard = folder.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return is_standard or folder.name in ("site-packages", "dist-packages")
