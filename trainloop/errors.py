"""Errors that reach the user as a message, and the exit status that goes with each."""

import difflib
import sys
import traceback
from collections.abc import Iterable

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 75  # EX_TEMPFAIL: try again


class UsageError(ValueError):
    """Bad settings or data. The message names the cause and the fix."""


class TrainingError(RuntimeError):
    """A failure of the run that trainloop can explain, such as a full disk."""


class BadRow(UsageError):
    """A row that cannot be used. Whoever reads the file adds its name and the line."""


class DropRow(Exception):
    """A valid row that is left out and counted. The message is the reason, the same for all such rows."""

    lost_labels = 0  # set if it is left out for its length


def exit_status(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return EXIT_INTERRUPTED
    return EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILED


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, UsageError | TrainingError) else f"{type(error).__name__}: {error}"


def report(error: BaseException) -> int:
    """Print an error, with a traceback only if trainloop cannot explain it, and return the exit status."""
    if not isinstance(error, UsageError | TrainingError | KeyboardInterrupt):
        traceback.print_exception(error)
    message = "interrupted" if isinstance(error, KeyboardInterrupt) else f"error: {describe(error)}"
    print(f"trainloop: {message}", file=sys.stderr, flush=True)
    return exit_status(error)


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known names; empty if none is near."""
    nearest = difflib.get_close_matches(name, sorted(set(known)), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def abridge(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    texts = [str(item) for item in items]
    if len(texts) > limit:
        texts[limit:] = [f"and {len(texts) - limit} more"]
    return separator.join(texts)
