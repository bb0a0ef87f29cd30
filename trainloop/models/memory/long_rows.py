"""Two ways to save memory on rows that do not fit although every layer is recomputed. Both cost time."""

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainloop.errors import TrainingError

MEMORY_SAVERS = frozenset({"tiled_mlp", "offloading"})
TILES = 8  # the same for every length, since ZeRO-3 needs all ranks to call a module equally often
PIECE_BYTES = 2**24  # torch rounds each pinned tensor up to a power of two, and keeps it for another of that size


def in_tiles(mlp: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """Only one tile's wide activations exist at a time; the backward pass computes them again."""
    tiles = hidden.tensor_split(TILES, dim=-2)
    return torch.cat([checkpoint(mlp, tile, use_reentrant=False) for tile in tiles], dim=-2)


def offloading(batch_shape: torch.Size) -> AbstractContextManager[Any]:
    """Inside, hidden states that wait for the backward pass leave the device. That is each recomputed layer's input."""

    def pack(tensor: Tensor) -> Tensor | _OnHost | _OnDisk:
        if tensor.dim() != 3 or tensor.shape[:2] != batch_shape:
            return tensor.detach()
        return _OnDisk(tensor.detach()) if tensor.is_cpu else _OnHost(tensor.detach())

    def unpack(saved: Tensor | _OnHost | _OnDisk) -> Tensor:
        return saved if isinstance(saved, Tensor) else saved.load()

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class _OnHost:
    """In pinned pieces. The copies are queued with the GPU's work, so the host waits for none."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.pieces = [piece.to("cpu", non_blocking=tensor.is_cuda) for piece in _in_pieces(tensor.contiguous())]

    def load(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for place, piece in zip(_in_pieces(tensor), self.pieces, strict=True):
            place.copy_(piece, non_blocking=tensor.is_cuda)
        return tensor


def _in_pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(PIECE_BYTES // tensor.element_size())


class _OnDisk:
    """In a file without a name, which vanishes with this object or with the process."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        try:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            self.file.write(_as_bytes(tensor.contiguous()))
            self.file.flush()
        except OSError as error:
            raise TrainingError(
                f"Cannot offload activations to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder on a disk with room, and run again with --resume."
            ) from None

    def load(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self.file.seek(0)
        self.file.readinto(_as_bytes(tensor))
        return tensor

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.raw.close()  # without a flush, which would fail again on a full disk


def _as_bytes(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()
