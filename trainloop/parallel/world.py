"""The processes of a run, and all that they say to each other. It knows no model."""

import itertools
import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainloop.errors import UsageError
from trainloop.parallel.devices import choose_device, share_cores
from trainloop.parallel.environment import Position, find_position

T = TypeVar("T")

POLL_SECONDS = 0.25
_runs_in_this_process = itertools.count()


class World:
    """All ranks must call its methods together, and in the same order."""

    def __init__(self, position: Position, device: torch.device) -> None:
        self.position = position
        self.device = device
        self.rank = position.rank
        self.size = position.world_size
        self.is_main = self.rank == 0
        self.num_exchanges = 0  # work that took part in one cannot be repeated by one rank alone
        self.store: Any = None
        if self.size > 1:
            prefix = f"trainloop/{next(_runs_in_this_process)}"
            self.store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())

    # Collectives. They are fast, and fail after --collective-timeout.

    def gather(self, values: Mapping[str, Any]) -> dict[str, list[float]]:
        """Each number from every rank, in rank order."""
        numbers = [float(value) for value in values.values()]
        if self.size == 1:
            return {name: [number] for name, number in zip(values, numbers, strict=True)}
        self.num_exchanges += 1
        local = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        by_rank = [torch.empty_like(local) for _ in range(self.size)]
        dist.all_gather(by_rank, local)
        return dict(zip(values, torch.stack(by_rank, dim=1).tolist(), strict=True))

    def sum(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Added in rank order, so that every rank gets the same bits."""
        return {name: sum(by_rank) for name, by_rank in self.gather(values).items()}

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

    # Long waits. They go through the rendezvous store, and so have no time limit.

    def wait_for_everyone(self) -> None:
        if self.size > 1:
            key = self._next_key()
            self.store.add(key, 1)
            wait_until(lambda: self.store.add(key, 0) == self.size)

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 and give every rank its result, which must be a JSON value."""
        if self.size == 1:
            return action()
        key = self._next_key()
        if self.is_main:
            self.store.set(key, json.dumps(action()))
        wait_until(lambda: self.store.check([key]))
        return json.loads(self.store.get(key))

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 fills the caches; the others then read them."""
        if not self.is_main:
            self.wait_for_everyone()
        yield
        if self.is_main:
            self.wait_for_everyone()
        self.wait_for_everyone()

    def _next_key(self) -> str:
        self.num_exchanges += 1
        return f"exchange/{self.num_exchanges}"


def wait_until(condition: Callable[[], bool]) -> None:
    pause = 0.001
    while not condition():
        time.sleep(pause)
        pause = min(2 * pause, POLL_SECONDS)


def join_world(timeout: float, needs_group: bool) -> World:
    """Join the launcher's process group, unless the caller already has. DeepSpeed and FSDP need one even alone."""
    position = find_position() or Position()
    device = choose_device(position)
    if device.type == "cpu":
        share_cores(position)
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
    return World(position, device)


def _rendezvous(position: Position, timeout: timedelta) -> dist.Store:
    if position.world_size == 1:
        return dist.HashStore()
    # Under torchrun the store is its own, and outlives a restart of the ranks.
    is_host = position.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if is_host and position.address in ("127.0.0.1", "localhost"):  # torch would listen on every interface
        listener = socket.create_server(("127.0.0.1", position.port)).detach()
    store = dist.TCPStore(
        position.address, position.port, None, is_host, timeout, wait_for_workers=False, master_listen_fd=listener
    )
    return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
