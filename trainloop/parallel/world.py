"""The processes of a run, and the sums, votes and results that they exchange. It knows no model."""

import itertools
import json
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainloop import compat
from trainloop.config.groups import HardwareSettings
from trainloop.errors import CodeFailed, Interrupted, TrainingError, UsageError
from trainloop.models.sequence_group import SequenceGroup
from trainloop.parallel.devices import choose_device, share_cores
from trainloop.parallel.environment import Position, find_position
from trainloop.parallel.heartbeat import GONE, STUCK, Beat, Heartbeat, missing_ranks, read_beats, silent_ranks

T = TypeVar("T")

POLL_SECONDS = 0.25
LOOKS_PER_TIMEOUT = 4
SECONDS_TO_JOIN = 600.0
SECONDS_TO_FIND_THE_CAUSE = 20.0
_runs_in_this_process = itertools.count()


class World:
    """All ranks must call its methods together, and in the same order."""

    def __init__(self, position: Position, device: torch.device, timeout: float, ranks_per_row: int = 1) -> None:
        self.timeout = timeout
        self.position = position
        self.device = device
        self.rank = position.rank
        self.size = position.world_size
        self.is_main = self.rank == 0
        # A replica works on rows of its own. It is one rank or, under --sequence-parallel, several neighbours.
        self.replica, place_in_replica = divmod(self.rank, ranks_per_row)
        self.num_replicas = self.size // ranks_per_row
        self.speaks_for_replica = place_in_replica == 0
        self.sequence_group = None
        if ranks_per_row > 1:
            process_group, _ = dist.new_subgroups(ranks_per_row)
            self.sequence_group = SequenceGroup(ranks_per_row, place_in_replica, process_group)
        self.num_exchanges = 0  # work that took part in one cannot be repeated by one rank alone
        self.store: Any = None
        if self.size > 1:
            prefix = f"trainloop/{next(_runs_in_this_process)}"
            self.store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
            self.heartbeat = Heartbeat(self.store, self.rank, self.size, timeout)
            self.limit_collectives()

    def limit_collectives(self) -> None:
        """In every process group so far, whoever made it. failures.py gives up a little earlier, and knows why."""
        compat.set_collective_timeout(self.timeout + SECONDS_TO_FIND_THE_CAUSE)

    def close(self) -> None:
        if self.size > 1:
            self.heartbeat.stop()

    @contextmanager
    def deadline(self) -> Iterator[None]:
        """For short work. Entering counts as progress, and the run ends if all ranks stay inside beyond the timeout."""
        if self.size == 1:
            yield
            return
        self.heartbeat.deadlines += 1
        had_deadline, self.heartbeat.has_deadline = self.heartbeat.has_deadline, True
        try:
            yield
        finally:
            self.heartbeat.has_deadline = had_deadline

    # Collectives. They are fast, and fail after --collective-timeout.

    def gather(self, values: Mapping[str, Any]) -> dict[str, list[float]]:
        """Each number from every rank, in rank order."""
        if self.size == 1:
            return {name: [number] for name, number in _read(values).items()}
        self.num_exchanges += 1
        local = torch.stack([self._on_device(value) for value in values.values()])
        by_rank = [torch.empty_like(local) for _ in range(self.size)]
        with self.deadline():  # here the host waits for its device
            dist.all_gather(by_rank, local)
            return dict(zip(values, torch.stack(by_rank, dim=1).tolist(), strict=True))

    def _on_device(self, value: Any) -> torch.Tensor:
        """Without waiting for the device, as reading a tensor or copying a number there would."""
        if isinstance(value, torch.Tensor):
            return value.detach().to(self.device, torch.float64).reshape(())
        return torch.full((), float(value), dtype=torch.float64, device=self.device)

    def sum(self, values: Mapping[str, Any]) -> dict[str, float]:
        return self.sum_and_max(values, {})[0]

    def sum_and_max(
        self, to_add: Mapping[str, Any], to_compare: Mapping[str, Any]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Sums are over replicas, whose ranks hold the same values. Added in order, they have the same bits on all."""
        gathered = self.gather({**to_add, **{f"max of {name}": value for name, value in to_compare.items()}})
        ranks_per_row = self.size // self.num_replicas
        sums = {name: sum(gathered[name][::ranks_per_row]) for name in to_add}
        return sums, {name: max(gathered[f"max of {name}"]) for name in to_compare}

    def max(self, value: int) -> int:
        return int(max(self.gather({"value": value})["value"]))

    def min(self, value: int) -> int:
        return int(min(self.gather({"value": value})["value"]))

    def any(self, condition: bool) -> bool:
        return bool(self.max(condition))

    def gather_lists(self, items: list[T]) -> list[T]:
        """All ranks' items, end to end in rank order. They travel pickled."""
        if self.size == 1:
            return items
        self.num_exchanges += 1
        by_rank: list[Any] = [None] * self.size
        dist.all_gather_object(by_rank, items)
        return [item for rank_items in by_rank for item in rank_items]

    def gather_from_replicas(self, items: list[T]) -> list[T]:
        """As `gather_lists`, for items that are the same on all ranks of a replica."""
        return self.gather_lists(items if self.speaks_for_replica else [])

    # Long waits. They go through the rendezvous store, and last for as long as the awaited ranks are at work.

    def wait_for_everyone(self, may_idle: bool = False) -> None:
        """With `may_idle`, the others need only be alive: a download or a pool of processes may work for them."""
        if self.size > 1:
            key = self._next_key()
            self.store.add(key, 1)
            self._wait(lambda: self.store.add(key, 0) == self.size, may_idle)

    @contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Around the user's code. If that fails or is given up on one rank, all raise, and so can save together."""
        failures: list[Exception] = []
        try:
            yield
        except (CodeFailed, Interrupted) as failure:
            failures.append(failure)
        self.wait_for_everyone(may_idle=True)  # it may wait for a server
        if failures := self.gather_lists(failures):
            raise failures[0]

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 and give every rank its result, which must be a JSON value."""
        if self.size == 1:
            return action()
        key = self._next_key()
        if self.is_main:
            self.store.set(key, json.dumps(action()))
        self._wait(lambda: self.store.check([key]), may_idle=False)
        return json.loads(self.store.get(key))

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 fills the caches; the others then read them."""
        if not self.is_main:
            self.wait_for_everyone(may_idle=True)
        yield
        if self.is_main:
            self.wait_for_everyone(may_idle=True)
        self.wait_for_everyone(may_idle=True)

    def _wait(self, is_over: Callable[[], bool], may_idle: bool) -> None:
        self.heartbeat.is_waiting = True
        beats_by_look: deque[list[Beat]] = deque(maxlen=LOOKS_PER_TIMEOUT + 1)
        while not wait_until(is_over, seconds=self.timeout / LOOKS_PER_TIMEOUT):
            beats = read_beats(self.store, self.size)
            beats_by_look.append(beats)
            if len(beats_by_look) <= LOOKS_PER_TIMEOUT:
                continue
            if silent := silent_ranks(beats_by_look[0], beats):
                raise missing_ranks(silent, GONE)
            stuck = [rank for rank, beat in enumerate(beats) if beat.idle_seconds > self.timeout]
            if stuck and not may_idle:
                raise missing_ranks(stuck, STUCK)
        self.heartbeat.is_waiting = False

    def _next_key(self) -> str:
        self.num_exchanges += 1
        return f"exchange/{self.num_exchanges}"


def _read(values: Mapping[str, Any]) -> dict[str, float]:
    """With one read of the device for all tensors."""
    on_device = [name for name, value in values.items() if isinstance(value, torch.Tensor) and not value.is_cpu]
    numbers = torch.stack([values[name].reshape(()) for name in on_device]).tolist() if on_device else []
    read = dict(zip(on_device, numbers, strict=True))
    return {name: float(read.get(name, value)) for name, value in values.items()}


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Returns whether it came true in time."""
    pause, deadline = 0.001, time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, POLL_SECONDS)
    return True


def join_world(hardware: HardwareSettings, needs_group: bool) -> World:
    """Join the launcher's process group, unless the caller already has. DeepSpeed and FSDP need one even alone."""
    position = find_position() or Position()
    hardware.check_sequence_parallel(position.world_size)
    timeout = hardware.collective_timeout
    device = choose_device(position)
    share_cores(position)  # beside a GPU too, for an optimiser that is offloaded
    if not dist.is_initialized() and (position.world_size > 1 or needs_group):
        backend, limit = dist.get_default_backend_for_device(device), timedelta(seconds=timeout)
        try:
            store = _rendezvous(position, max(timeout, SECONDS_TO_JOIN))
            dist.init_process_group(
                backend, store=store, rank=position.rank, world_size=position.world_size, timeout=limit
            )
        except (dist.DistError, OSError) as error:
            raise TrainingError(
                f"Rank {position.rank} cannot meet the others at {position.address}:{position.port}, where rank 0 "
                f"listens: {error}. Check MASTER_ADDR and MASTER_PORT."
            ) from None
    if dist.is_initialized() and dist.get_world_size() != position.world_size:
        raise UsageError(
            f"The process group has {dist.get_world_size()} ranks, but WORLD_SIZE says {position.world_size}. "
            "Start the run with torchrun, `accelerate launch --multi_gpu`, srun or --num-devices."
        )
    return World(position, device, timeout, hardware.sequence_parallel)


def _rendezvous(position: Position, seconds: float) -> dist.Store:
    if position.world_size == 1:
        return dist.HashStore()
    # Under torchrun the store is its own, and outlives a restart of the ranks.
    is_host = position.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if is_host and position.address in ("127.0.0.1", "localhost"):  # torch would listen on every interface
        listener = socket.create_server(("127.0.0.1", position.port)).detach()
    timeout = timedelta(seconds=seconds)
    connection = dist.TCPStore(
        position.address, position.port, None, is_host, timeout, wait_for_workers=False, master_listen_fd=listener
    )
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", connection)
    keys = [f"joined/{rank}" for rank in range(position.world_size)]
    store.set(keys[position.rank], "")
    if not wait_until(lambda: store.check(keys), seconds):
        absent = [rank for rank, key in enumerate(keys) if not store.check([key])]
        raise missing_ranks(absent, "which has not started. See its own log")
    return store
