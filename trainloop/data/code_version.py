"""Identifies the code of a task, for the token cache's key and for a resume."""

import ast
import hashlib
import inspect
import re
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import version
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent.resolve()
_LIBRARIES = ("transformers", "tokenizers", "jinja2")


def code_version(task_class: type) -> str:
    """Covers trainloop, the tokenising libraries, and a user's task with the modules of theirs that it imports."""
    digest = hashlib.sha256(_trainloop_version())
    classes = [
        kind for kind in task_class.__mro__ if kind.__module__.partition(".")[0] not in ("builtins", "abc", "torch")
    ]
    try:
        pending = [Path(inspect.getfile(kind)).resolve() for kind in classes]
        seen = set()
        while pending:
            file = pending.pop()
            if file not in seen and not file.is_relative_to(_PACKAGE):
                seen.add(file)
                digest.update(file.read_bytes())
                pending += [found for found in _imported_files(file) if not _is_installed(found, beside=file)]
    except (OSError, TypeError, SyntaxError):  # defined in a notebook, where it may change at any time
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


def _imported_files(file: Path) -> Iterator[Path]:
    """Found without importing them, so also those that are imported only while a row is encoded."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, sys.path)
        elif isinstance(node, ast.ImportFrom):
            folders = [str(file.parents[node.level - 1])] if node.level else sys.path
            for alias in node.names:  # each may be a module itself
                yield from _files_of(".".join(filter(None, [node.module, alias.name])), folders)


def _files_of(module: str, folders: list[str]) -> Iterator[Path]:
    for name in module.split("."):
        spec = PathFinder.find_spec(name, folders)
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield Path(spec.origin).resolve()
        folders = list(spec.submodule_search_locations or [])


def _is_installed(file: Path, beside: Path) -> bool:
    """A library, as opposed to the user's code. A task that is installed itself brings its own package along."""
    for index, part in enumerate(file.parts):
        if part in ("site-packages", "dist-packages"):
            return file.parts[: index + 2] != beside.parts[: index + 2]
    return file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
