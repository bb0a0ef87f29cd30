"""Spares a tiny run what costs more than its training. A test that looks at one of these is marked `no_shortcuts`."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from trainloop.models.memory.rehearsal import Cost, Rehearsal


@contextmanager
def shortcuts(rehearses=False):
    with ExitStack() as stack:
        if not rehearses:  # a tiny model's activations are as good as none
            stack.enter_context(patch.object(Rehearsal, "cost", lambda *_, **__: Cost(0, 0, 0, 0)))
        stack.enter_context(patch("os.fsync", lambda descriptor: None))
        stack.enter_context(patch("trainloop.training.outputs.render_runs", lambda runs: ""))
        for module in ("training.finish", "models.path_chooser"):
            stack.enter_context(patch(f"trainloop.{module}.release_memory", lambda: None))
        yield
