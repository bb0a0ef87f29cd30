"""Things that go wrong, made to go wrong at a chosen update and rank."""

import ctypes
import os
import signal
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from trainloop.checkpoint import tensors
from trainloop.models.sequence_group import SequenceGroup
from trainloop.parallel.engines.base import Engine
from trainloop.tasks.lm import LanguageModelling
from trainloop.training.loop import Trainer


def stall(kind):
    """`hang` blocks only the thread that trains, as a dead disk does."""
    if kind == "hang":
        time.sleep(600)
    if kind == "spin":  # as a thread does that waits for a GPU
        lock, library = ctypes.c_int(), ctypes.CDLL(None)
        library.pthread_spin_init(ctypes.byref(lock), 0)
        while True:
            library.pthread_spin_lock(ctypes.byref(lock))
    os.kill(os.getpid(), signal.SIGSTOP if kind == "SIGSTOP" else signal.SIGKILL)


@contextmanager
def injected(kind=None, steps=(), rank=0, during="training", rows=3, seconds=0):
    """`steps` are updates; an evaluation counts as the step before it, as in the metrics."""
    now = {"step": 0}
    here = rank in (int(os.environ.get("RANK", 0)), "all")
    train, train_step = Trainer.train, Trainer.train_step
    forward, encode = LanguageModelling.forward, LanguageModelling.encode
    checksum, check_prepared = tensors.file_checksum, Engine.check_prepared

    def counting_train_step(self, step):
        now["step"] = step
        if kind == "stop" and here and step in steps:  # for any task
            os.kill(os.getpid(), signal.SIGTERM)
        if kind == "a second exchange" and step in steps:  # it is an error if the last update made one
            assert self.engine.world.num_exchanges == now["exchanges"] + 1
        now["exchanges"] = self.engine.world.num_exchanges
        return train_step(self, step)

    def counting_train(self, **options):
        now["step"] = self.state.step
        return train(self, **options)

    def faulty_forward(self, batch):
        sums = forward(self, batch)
        if not (here and now["step"] in steps and during == ("training" if self.training else "evaluation")):
            return sums
        if kind == "nan":
            sums["loss"] = sums["loss"] * torch.nan
        elif kind in ("hang", "spin"):
            stall(kind)
        elif kind == "error":
            raise RuntimeError("a fault on purpose")
        elif kind == "oom" and sum(len(part.label_counts) for part in batch) > rows:
            if not self.training:
                raise torch.OutOfMemoryError
            # After the backward pass has already added to some gradients.
            first = next(parameter for parameter in self.parameters() if parameter.requires_grad)
            handle = first.register_hook(lambda _: (handle.remove(), torch.empty(2**60)))
        elif kind.startswith("SIG") and now.get("signalled") != now["step"]:
            now["signalled"] = now["step"]
            for name in kind.split("+"):
                os.kill(os.getpid(), getattr(signal, name))
                time.sleep(0.01)
        return sums

    def slow_encode(self, row):
        if not now.get("slept"):
            now["slept"] = True
            time.sleep(seconds)
        return encode(self, row)

    def dying_checksum(path):
        if here and now["step"] in steps and during == "saving":
            if kind == "full disk":
                Path("/dev/full").write_bytes(b"more")
            stall(kind)
        return checksum(path)

    def replacing_a_weight(self, task):
        task.model.model.norm.weight = torch.nn.Parameter(torch.ones(32))
        check_prepared(self, task)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Trainer, "train_step", counting_train_step))
        stack.enter_context(patch.object(Trainer, "train", counting_train))
        stack.enter_context(patch.object(LanguageModelling, "forward", faulty_forward))
        stack.enter_context(patch.object(LanguageModelling, "encode", slow_encode))
        stack.enter_context(patch.object(tensors, "file_checksum", dying_checksum))
        if kind == "a replaced weight":
            stack.enter_context(patch.object(Engine, "check_prepared", replacing_a_weight))
        if kind == "swapped stretches":
            exchange = SequenceGroup.all_to_all
            stack.enter_context(patch.object(SequenceGroup, "all_to_all", lambda *given: exchange(*given).flip(1)))
        yield
