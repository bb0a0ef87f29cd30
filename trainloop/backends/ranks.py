"""The processes of a run: joining them, waiting for each other, and failing together."""

import itertools
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from trainloop.backends.environment import Position, find_position, user_set_thread_count
from trainloop.backends.launcher import LAUNCHER_PID
from trainloop.errors import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, TrainingError, UsageError, describe, exit_status

T = TypeVar("T")

POLL_SECONDS = 0.25
SECONDS_TO_FAIL_ALIKE = 1.5  # bad data makes every rank raise, each at its own pace
_runs_in_this_process = itertools.count()


class Ranks:
    """Waiting here goes through the rendezvous store, so unlike a collective it has no time limit."""

    def __init__(self, position: Position, device: torch.device) -> None:
        self.position, self.device = position, device
        self.rank, self.world_size = position.rank, position.world_size
        self.is_main = self.rank == 0
        self.on_failure: Callable[[BaseException], None] = lambda error: None  # runs before a forced exit
        self._meetings = itertools.count()
        self._ending = threading.Event()
        self._store: Any = None
        if self.world_size > 1:
            prefix = f"trainloop/{next(_runs_in_this_process)}"
            self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())

    def wait_for_everyone(self) -> None:
        if self._store is not None:
            key = f"meeting/{next(self._meetings)}"
            self._store.add(key, 1)
            self._wait_until(lambda: self._store.add(key, 0) == self.world_size)

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 and give every rank its result, which must be a JSON value."""
        if self._store is None:
            return action()
        key = f"result/{next(self._meetings)}"
        if self.is_main:
            self._store.set(key, json.dumps(action()))
        self._wait_until(lambda: self._store.check([key]))
        return json.loads(self._store.get(key))

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 fills the caches; the others then read them."""
        if not self.is_main:
            self.wait_for_everyone()
        yield
        if self.is_main:
            self.wait_for_everyone()
        self.wait_for_everyone()

    @contextmanager
    def failing_together(self, supervised: bool) -> Iterator[None]:
        """An error on one rank ends the others with its message. Under a supervisor, such as Ray, that does it."""
        if self._store is None or supervised:
            yield
            return
        watcher = threading.Thread(target=self._watch, args=(self._store.clone(),), daemon=True)
        watcher.start()
        try:
            yield
            self.wait_for_everyone()
        except BaseException as error:
            self._ending.set()
            if (first := self._announce(error)) is not error:
                raise first from None
            raise
        finally:
            self._ending.set()
            watcher.join()
        dist.barrier()  # rank 0 hosts the store, so it must be the last to leave it

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        pause = 0.001
        while not condition():
            time.sleep(pause)
            pause = min(2 * pause, POLL_SECONDS)

    def _announce(self, error: BaseException) -> BaseException:
        """Tell the others, and return the run's first error: a later one is mostly its echo."""
        own = json.dumps([self.rank, exit_status(error), describe(error)]).encode()
        first = own
        with suppress(dist.DistError):
            first = self._store.compare_set("error", "", own)
            self._store.add("informed", 1)
            deadline = time.monotonic() + SECONDS_TO_FAIL_ALIKE + 8 * POLL_SECONDS
            if not isinstance(error, KeyboardInterrupt):
                self._wait_until(
                    lambda: self._store.add("informed", 0) >= self.world_size or time.monotonic() > deadline
                )
        return error if json.loads(first)[1:] == json.loads(own)[1:] else _relayed(first)

    def _watch(self, store: Any) -> None:
        launcher = os.environ.get(LAUNCHER_PID)
        while not self._ending.wait(POLL_SECONDS):
            try:
                if launcher and int(launcher) != os.getppid():
                    error: BaseException = TrainingError("the process that started this rank is gone.")
                elif store.check(["error"]):
                    error = _relayed(store.get("error"))
                else:
                    continue
            except dist.DistError:
                error = TrainingError("lost the connection to rank 0.")
            if self._ending.wait(SECONDS_TO_FAIL_ALIKE):
                return
            # The main thread may be deep in a collective that will never finish.
            try:
                self.on_failure(error)
                print(f"trainloop: error: {describe(error)}", file=sys.stderr, flush=True)
                store.add("informed", 1)
            finally:
                os._exit(exit_status(error))


def _relayed(announcement: bytes) -> BaseException:
    rank, status, message = json.loads(announcement)
    kind = {EXIT_USAGE: UsageError, EXIT_INTERRUPTED: KeyboardInterrupt, EXIT_FAILED: TrainingError}[status]
    return kind(f"on rank {rank}: {message}")


def join_ranks(timeout: float, needs_group: bool) -> Ranks:
    """Join the launcher's process group, unless the caller already has. DeepSpeed and FSDP need one even alone."""
    position = find_position() or Position()
    device = _choose_device(position)
    is_launched = position.local_world_size > 1 or "OMP_NUM_THREADS" in os.environ
    if device.type == "cpu" and is_launched and not user_set_thread_count():
        torch.set_num_threads(max(1, usable_cores() // position.local_world_size))
    if not dist.is_initialized() and (position.world_size > 1 or needs_group):
        limit = timedelta(seconds=timeout)
        backend = dist.get_default_backend_for_device(device)
        store = _rendezvous(position, max(limit, timedelta(minutes=10)))
        dist.init_process_group(backend, store=store, rank=position.rank, world_size=position.world_size, timeout=limit)
    if dist.is_initialized() and dist.get_world_size() != position.world_size:
        raise UsageError(
            f"The process group has {dist.get_world_size()} ranks, but WORLD_SIZE says {position.world_size}. "
            "Start the run with torchrun, `accelerate launch --multi_gpu`, srun or --num-devices."
        )
    return Ranks(position, device)


def usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


def _rendezvous(position: Position, timeout: timedelta) -> dist.Store:
    if position.world_size == 1:
        return dist.HashStore()
    # Under torchrun the store is its own, and outlives a restart of the ranks.
    hosts = position.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if hosts and position.address in ("127.0.0.1", "localhost"):  # torch would listen on every interface
        listener = socket.create_server(("127.0.0.1", position.port)).detach()
    store = dist.TCPStore(
        position.address, position.port, None, hosts, timeout, wait_for_workers=False, master_listen_fd=listener
    )
    return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _choose_device(position: Position) -> torch.device:
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        return torch.device("cpu")
    if assigned := os.environ.get("ACCELERATE_TORCH_DEVICE"):  # by Ray
        device = torch.device(assigned)
    elif torch.cuda.is_available():
        visible = torch.cuda.device_count()
        bound_by_slurm = visible == 1 and "SLURM_PROCID" in os.environ
        if position.local_rank >= visible and not bound_by_slurm:
            raise UsageError(f"{position.local_world_size} processes need as many GPUs, but {visible} are visible.")
        device = torch.device("cuda", position.local_rank % visible)
    else:
        device = torch.device("mps" if torch.backends.mps.is_available() and position.world_size == 1 else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
