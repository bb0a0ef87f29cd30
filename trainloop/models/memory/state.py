"""What a rank holds besides activations: weights, gradients, the optimiser's state, and each engine's buffers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn

from trainloop.models.device_setup import DeviceSetup, full_shape
from trainloop.models.loading import transformer_blocks
from trainloop.models.quantisation import packable_experts

GPUS_PER_NODE = 8
SCALE_BYTES = 0.016  # for each 4-bit weight: NF4's scales, which are quantised too


@dataclass(frozen=True)
class Size:
    """In parameters."""

    total: int
    trained: int

    @classmethod
    def of(cls, parameters: Iterable[Tensor]) -> Self:
        counts = [(full_shape(parameter).numel(), parameter.requires_grad) for parameter in parameters]
        return cls(sum(count for count, _ in counts), sum(count for count, trains in counts if trains))


@dataclass(frozen=True)
class Weights:
    trained: int  # parameters
    frozen_bytes: float
    stored_bytes: float  # of a checkpoint that has to be converted as it loads; else 0
    outside_layers: Size  # mostly the embeddings
    largest_layer: Size
    largest_tensor: Size
    unsharded_bytes: float = 0
    trained_in_matrices: int = 0  # of the layers
    in_4bit: bool = False
    merged: int = 0  # parameters of a base model that the export loads in fp32, to merge an adapter into it

    @classmethod
    def of(
        cls,
        skeleton: Any,
        setup: DeviceSetup,
        in_4bit: bool,
        has_adapter: bool,
        stored_dtype: Any,
        packs_experts: bool = False,
    ) -> Self:
        """`skeleton` has its adapter in it."""
        layers = transformer_blocks(skeleton)
        in_layers = {parameter for layer in layers for parameter in layer.parameters()}
        whole = Size.of(skeleton.parameters())
        dtype = setup.weight_dtype(frozen=has_adapter or not whole.trained)
        frozen_bytes: float = (whole.total - whole.trained) * dtype.itemsize
        unsharded_bytes = 0.0
        if in_4bit:
            linear = [module.weight for layer in layers for module in layer.modules() if type(module) is nn.Linear]
            matrices = linear + (packable_experts(skeleton) if packs_experts else [])
            sizes = [weight.numel() for weight in matrices if not weight.requires_grad]
            frozen_bytes -= sum(sizes) * (dtype.itemsize - 0.5)
            # No engine shards the scales, or the buffers that matrices are unpacked into.
            unsharded_bytes = sum(sizes) * SCALE_BYTES + sum(set(sizes)) * dtype.itemsize
        is_converted = in_4bit or stored_dtype not in (None, dtype)
        return cls(
            trained=whole.trained,
            trained_in_matrices=Size.of(parameter for parameter in in_layers if parameter.dim() == 2).trained,
            frozen_bytes=frozen_bytes,
            stored_bytes=whole.total * getattr(stored_dtype, "itemsize", 2) if is_converted else 0,
            outside_layers=Size.of(parameter for parameter in skeleton.parameters() if parameter not in in_layers),
            largest_layer=_largest(Size.of(layer.parameters()) for layer in layers),
            largest_tensor=_largest(Size.of([parameter]) for parameter in skeleton.parameters()),
            unsharded_bytes=unsharded_bytes,
            in_4bit=in_4bit,
        )

    def beside(self, parameters: Iterable[nn.Parameter]) -> Self:
        """With those of other models on the device."""
        parameters = list(parameters)
        frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        return replace(
            self,
            trained=self.trained + Size.of(parameters).trained,
            frozen_bytes=self.frozen_bytes + sum(full_shape(p).numel() * p.element_size() for p in frozen),
        )


def _largest(sizes: Iterable[Size]) -> Size:
    return max(sizes, key=lambda size: size.total, default=Size(0, 0))


@dataclass(frozen=True)
class State:
    """Bytes on one rank's device."""

    persistent: float  # weights and the optimiser's state
    gradients: float = 0  # from an update's first backward pass to its step
    in_passes: float = 0  # weights that are gathered, and gradients on their way to other ranks
    in_step: float = 0  # of the optimiser
    in_export: float = 0  # whole weights, which are put together in the host's memory


def checkpoint_bytes(weights: Weights, setup: DeviceSetup) -> float:
    """The trained weights in fp32, and the optimiser's state."""
    elsewhere = weights.trained - weights.trained_in_matrices
    state = weights.trained_in_matrices * setup.optimizer_bytes + elsewhere * setup.optimizer_bytes_elsewhere
    return 4 * weights.trained + state


def host_bytes(weights: Weights, setup: DeviceSetup, offloaded_activations: float) -> float:
    """The most that one machine with GPUs holds for all its ranks, as they load, train or export."""
    sharding, ranks = setup.sharding, setup.world_size
    local_ranks = min(ranks, GPUS_PER_NODE)
    width = setup.weight_dtype(frozen=False).itemsize
    model = weights.frozen_bytes + width * weights.trained
    loading = model
    if setup.sharded:
        loading = model / ranks + width * weights.largest_tensor.total
    if weights.in_4bit:  # each matrix goes straight to the device
        loading = width * weights.largest_tensor.total

    offloaded = 0.0
    if sharding.offloads_optimizer:  # with the master weights and their gradients
        offloaded += (checkpoint_bytes(weights, setup) + 4 * weights.trained) / ranks
    if sharding.offloads_weights:
        offloaded += model / ranks
    # Pinned memory is not handed back before the export.
    at_the_end = local_ranks * (offloaded + offloaded_activations) + 4 * (weights.trained + weights.merged)
    return max(local_ranks * (loading + weights.unsharded_bytes), at_the_end)


def engine_state(weights: Weights, setup: DeviceSetup) -> State:
    sharding, ranks, unsharded = setup.sharding, setup.world_size, weights.unsharded_bytes
    trained, frozen, width = weights.trained, weights.frozen_bytes, setup.compute_dtype.itemsize
    kept = checkpoint_bytes(weights, setup) / max(trained, 1)  # an fp32 weight and its state
    if sharding.kind == "none":
        persistent = unsharded + frozen + kept * trained
        if ranks == 1:
            return State(persistent, gradients=4 * trained)
        return State(persistent + 4 * trained)  # DDP's gradients stay in its buckets

    if sharding.kind == "fsdp":
        root, layer = weights.outside_layers, weights.largest_layer
        # One layer runs while the next arrives. Gradients are copied to fp32 to be reduced.
        layers = 3 * width * layer.total + (width + 4) * layer.trained
        return State(
            persistent=unsharded + (frozen + kept * trained) / ranks,
            gradients=4 * trained / ranks,
            in_passes=width * root.total + layers,
            in_step=(width + 4) * root.trained,
            in_export=4 * trained,
        )

    # DeepSpeed keeps fp32 master weights beside those that the model computes with.
    on_device = setup.device.type == "cpu" or not sharding.offloads_optimizer
    share = trained / ranks if on_device else 0
    model, largest = frozen + width * trained, weights.largest_tensor
    reducing = max((width + 4) * min(sharding.bucket_size, trained), 4 * largest.trained)  # a bucket, and its fp32 copy
    if sharding.kind in ("zero1", "zero2"):
        gradients = 4 * trained if sharding.kind == "zero1" else 4 * share  # under ZeRO-1 every rank adds up all
        return State(unsharded + model + kept * share, gradients, reducing, in_step=4 * share, in_export=4 * trained)
    shard = 0 if sharding.offloads_weights and setup.device.type != "cpu" else model / ranks
    gathered = width * (largest.total + 2 * weights.largest_layer.total)
    travelling = max(width * largest.total, reducing)
    return State(unsharded + shard + (kept + 4) * share, in_passes=gathered + travelling, in_export=4 * trained)
