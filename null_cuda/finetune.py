"""Runs `trainloop finetune FLAGS...` on the null device, and prints one JSON line for each update.

The line of update 0 is the start-up: loading, the start-up check, compiling, and measuring the token budget.
NULL_RANKS=8 makes this process the first of eight ranks, on torch's fake process group.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from trainloop import compat, finetune
from trainloop.models.check import self_check
from trainloop.models.check.compare import Expected
from trainloop.models.sampling.decode_loop import DecodeLoop
from trainloop.parallel.engines.ddp import DataParallel
from trainloop.parallel.environment import Position
from trainloop.parallel.world import World
from trainloop.training import run
from trainloop.training.checkpointer import Checkpointer
from trainloop.training.inference import EngineInference
from trainloop.training.loop import Trainer

COUNTERS = ("launches", "graph_nodes", "waits", "captures", "stale_replays")
peaks: dict[str, float] = {}  # since the last line


def counter(name: str) -> int:
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"null_{name}").value


def totals() -> dict[str, int]:
    counts = {"host_cpu_ms": round(1000 * time.process_time())}
    counts |= {name: counter(name) for name in COUNTERS}
    return counts | {"compilations": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def note_peaks() -> None:
    found = {
        "peak_allocated_gb": torch.cuda.max_memory_allocated(),
        "peak_reserved_gb": torch.cuda.max_memory_reserved(),
    }
    for name, size in found.items():
        peaks[name] = max(peaks.get(name, 0), round(size / 1e9, 2))
    torch.cuda.reset_peak_memory_stats()


def print_line(update: int, since: Mapping[str, int]) -> None:
    line: dict[str, float] = {"update": update}
    line |= {name: total - since.get(name, 0) for name, total in totals().items()}
    note_peaks()
    line |= peaks
    peaks.clear()
    line["pinned_host_gb"] = round(counter("pinned_bytes") / 1e9, 2)
    print(json.dumps(line), flush=True)


def count_each_update() -> None:
    train, train_step = Trainer.train, Trainer.train_step

    def counted_train(trainer: Trainer) -> str:
        print_line(0, since={})
        return train(trainer)

    def counted_step(trainer: Trainer, step: int) -> None:
        torch.cuda.reset_peak_memory_stats()
        before = totals()
        train_step(trainer, step)
        print_line(step, since=before)

    torch.accelerator.reset_peak_memory_stats = note_peaks  # as the budget is measured
    Trainer.train = counted_train
    Trainer.train_step = counted_step


def compare_nothing() -> None:
    """Every read gives zeros. So the start-up checks run their passes, and fail only by an exception."""
    Expected.error = lambda expected, found: 0.0
    self_check.refuse_if_it_sees_ahead = lambda *_: None
    os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # it counts an image's tokens


def make_up_sums() -> None:
    """Tasks divide by sums and their differences, so they read 1, 2, 3 and so on. Numbers on the host stay."""
    gather = World.gather

    def made_up(world: World, values: Mapping[str, Any]) -> dict[str, list[float]]:
        gather(world, values)
        by_rank = {}
        for place, (name, value) in enumerate(values.items(), start=1):
            by_rank[name] = [float(place if torch.is_tensor(value) else value)] * world.size
        return by_rank

    World.gather = made_up


def make_answers_differ() -> None:
    """Equal ones would be computed once, as a shared prefix."""
    take_turn = DecodeLoop.take_turn

    def with_different_first_tokens(*arguments: Any) -> dict[int, Any]:
        samples = take_turn(*arguments)
        for number, sample in samples.items():
            sample.ids[0] = number % 256
        return samples

    DecodeLoop.take_turn = with_different_first_tokens


def save_nothing() -> None:
    """No weight reads as finite."""
    Trainer.save = Checkpointer.save = lambda *_, **__: None
    run.finish = lambda trainer, data, status, *_: {"status": status}


def be_first_of(ranks: int) -> None:
    """The others are imagined. They are never late, and they say what this one says."""
    import_module("torch.testing._internal.distributed.fake_pg")  # it registers the backend
    os.environ |= Position(world_size=ranks).variables()
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    prepare = DataParallel.prepare

    def leave_as_it_is(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """The fake group's futures hold no result, which DDP needs."""
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    def prepare_with_hook(engine: DataParallel, module: torch.nn.Module) -> None:
        prepare(engine, module)
        engine.model.register_comm_hook(None, leave_as_it_is)

    DataParallel.prepare = prepare_with_hook
    World.gather_lists = lambda world, items: items
    EngineInference.map_over_ranks = lambda inference, function, rows: inference.apply(function, list(rows))
    World.wait_for_everyone = lambda world, may_idle=False: None
    compat.set_collective_timeout = lambda seconds: None
    compat.count_collectives = dict
    torch.nn.parallel.distributed._verify_param_shape_across_processes = lambda *_: None


def main() -> int:
    if not hasattr(ctypes.CDLL(None), "null_launches"):
        sys.exit('The null device is not loaded. Start this with: make null-cuda ARGS="FLAGS"')
    torch.backends.cudnn.enabled = False  # the device has none, so convolutions take torch's own kernels
    count_each_update()
    compare_nothing()
    make_up_sums()
    make_answers_differ()
    save_nothing()
    ranks = os.environ.get("NULL_RANKS", "1")
    if not ranks.isdecimal() or int(ranks) < 1:
        sys.exit(f"null device: NULL_RANKS must be a positive whole number, and is '{ranks}'.")
    if int(ranks) > 1:
        be_first_of(int(ranks))
    return finetune.main()


if __name__ == "__main__":
    finetune.exit_with(main())
