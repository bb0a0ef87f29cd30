"""Errors that reach the user as a message, and the exit status that goes with each."""

import difflib
import errno
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: try again
EXIT_CLOSED_PIPE = 141  # as if SIGPIPE had ended the process
ONLY_TYPOS = 0.85  # for `suggest`, where another program's name for something else may look much like one of ours
# What other programs call a command, a task or a setting of ours.
_OUR_WORDS = {
    "train": "finetune",
    "sft": "lm",
    "--model": "--model-name",
    "--data": "--train-path",
    "--epochs": "--num-epochs",
    "model": "model_name",
    "data": "train_path",
    "epochs": "num_epochs",
}
_PATH_FAULTS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP, errno.EIO, errno.ESTALE)


class UsageError(ValueError):
    """Bad settings or data. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """A failure of the run that trainloop can explain, such as a full disk."""


class Diverged(TrainingError):
    """The weights or their gradients are no longer finite."""


class CodeFailed(TrainingError):
    """A reward, a tool or an environment has failed. All ranks raise it between two updates, so the run is saved."""


class Interrupted(Exception):
    """All ranks have agreed to save and leave. The run is to be resumed later."""


class BadRow(UsageError):
    """A row that cannot be used. Whoever reads the file adds its name and the line."""


class DropRow(Exception):
    """A valid row that is left out and counted. The message is the reason, the same for all such rows."""

    lost_labels = 0  # set if it is left out for its length


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # torch's, without importing it
        return True
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def is_disk_full(error: BaseException) -> bool:
    """By its text, since libraries that are written in Rust raise a bare Exception."""
    return any(sign in str(error) for sign in ("No space left on device", "Disk quota exceeded", "File too large"))


@contextmanager
def reading(path: Path | str, fix: str) -> Iterator[None]:
    """Wraps a library's reading of a user's file or folder. Whatever it raises is a fault of that input."""
    try:
        yield
    except (UsageError, TrainingError):
        raise
    except Exception as error:
        if is_out_of_memory(error) or is_disk_full(error):
            raise
        refuse_lfs_pointers(Path(path))
        raise UsageError(f"Cannot read {path}: {_first_lines(error)}. {fix}") from None


def refuse_lfs_pointers(path: Path) -> None:
    """In a folder, any of its files."""
    with suppress(OSError):
        for file in sorted(path.iterdir()) if path.is_dir() else [path]:
            if (
                file.is_file()
                and file.stat().st_size < 1024
                and file.read_bytes().startswith(b"version https://git-lfs")
            ):
                raise UsageError(f"{file} is only a Git LFS pointer. Fetch its content with `git lfs pull`.")


def _first_lines(error: BaseException) -> str:
    text = " ".join(str(error).split())[:400].rstrip(".")
    return f"{text} is missing" if isinstance(error, KeyError) else text or type(error).__name__


def exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return EXIT_INTERRUPTED
    return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED


def _explanation(error: BaseException) -> str | None:
    """Memory and disk can run out inside any call, and a file system can refuse any path."""
    if isinstance(error, UsageError | TrainingError):
        return str(error)
    if is_out_of_memory(error):
        return f"Out of memory: {_first_lines(error)}. `trainloop check` shows what each backend would need."
    if is_disk_full(error):
        return f"The disk is full: {_first_lines(error)}. Free some space and run again."
    if isinstance(error, OSError) and error.errno in _PATH_FAULTS and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}. Check that path, its permissions and its disk."
    if isinstance(error, RuntimeError) and "home directory" in str(error):  # as Path.expanduser says it
        return "A path begins with ~ and the name of no user. Write ~/ for your own home, or ./~ for a file so named."
    return None


def describe(error: BaseException) -> str:
    return _explanation(error) or f"{type(error).__name__}: {error}"


def report(error: BaseException) -> int:
    """Print an error, with a traceback only if trainloop cannot explain it, and return the exit status."""
    if isinstance(error, BrokenPipeError):  # the reader has seen enough, as `head` has
        return EXIT_CLOSED_PIPE
    with suppress(OSError):
        if not (isinstance(error, KeyboardInterrupt) or _explanation(error)):
            traceback.print_exception(error)
        message = "interrupted" if isinstance(error, KeyboardInterrupt) else f"error: {describe(error)}"
        print(f"trainloop: {message}", file=sys.stderr, flush=True)
    return exit_status(error)


def flush_output(status: int) -> int:
    """Before the interpreter does, which would print a report of its own. Returns the status to exit with."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            if stream is sys.stdout and status == 0:
                status = report(error)
    return status


def suggest(name: str, known: Iterable[str], similarity: float = 0.6) -> str:
    """A sentence, with a leading space, that offers the nearest known names; empty if none is near."""
    names = sorted(set(known))
    if _OUR_WORDS.get(name) in names:
        return f" Did you mean {_OUR_WORDS[name]}?"
    nearest = difflib.get_close_matches(name, names, n=3, cutoff=similarity)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def describe_size(size: int) -> str:
    """In bytes."""
    unit, per_unit = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / per_unit:.1f} {unit}"


def abridge(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    texts = [str(item) for item in items]
    if len(texts) > limit:
        texts[limit:] = [f"and {len(texts) - limit} more"]
    return separator.join(texts)
