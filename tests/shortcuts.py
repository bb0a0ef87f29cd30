"""Spares a tiny run what costs more than its training. A test that looks at one of these is marked `no_shortcuts`."""

from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch


@contextmanager
def shortcuts():
    with ExitStack() as stack:
        stack.enter_context(patch("os.fsync", lambda descriptor: None))
        stack.enter_context(patch("trainloop.training.outputs.render_run", lambda folder, progress: ""))
        stack.enter_context(patch("trainloop.training.forgetting.ROWS", Path(__file__).with_name("general_text.jsonl")))
        for module in ("training.finish", "models.check.self_check", "sweep.workers"):
            stack.enter_context(patch(f"trainloop.{module}.release_memory", lambda: None))
        yield
