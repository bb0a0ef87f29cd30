"""Every patch of another library, each with its reason. Look here first when raising a bound in setup.cfg.

tests/test_compat.py has a test for each function.
Libraries besides torch are imported inside the functions, because most runs need only a few of them.
"""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.nn.attention import varlen


@contextmanager
def _replaced(module_name: str, attribute: str, replacement: Any) -> Iterator[None]:
    module = import_module(module_name)
    original = getattr(module, attribute)
    setattr(module, attribute, replacement)
    try:
        yield
    finally:
        setattr(module, attribute, original)


# torch

_VARLEN_SHARES_KEYS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, *bounds: Any, **options: Any) -> Tensor:
    """torch's `varlen_attn`, for (tokens, heads, width) tensors whose keys may have fewer heads than the queries.

    torch 2.11 has no `enable_gqa`, so there the keys and values are repeated for each query head.
    """
    queries_per_key = query.shape[1] // key.shape[1]
    if _VARLEN_SHARES_KEYS:
        options["enable_gqa"] = queries_per_key > 1
    elif queries_per_key > 1:
        key = key.repeat_interleave(queries_per_key, dim=1)
        value = value.repeat_interleave(queries_per_key, dim=1)
    attended: Any = varlen.varlen_attn(query, key, value, *bounds, **options)
    return attended


def register_varlen_attention_on_cpu(forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
    """`varlen_attn` is two private operators, whose arguments grow from version to version."""

    def forward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
        *tensors, _, _, _, scale, window_size = arguments[:10]
        random_state = torch.zeros(2, dtype=torch.uint64)
        return *forward(*tensors, scale, window_size[0]), random_state

    def backward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
        *tensors, _, _, _, _, scale, window_size = arguments[:14]
        return backward(*tensors, scale, window_size[0])

    torch.library.register_kernel("torch_attn::_varlen_attn", "cpu", forward_kernel)
    torch.library.register_kernel("torch_attn::_varlen_attn_backward", "cpu", backward_kernel)


def set_collective_timeout(seconds: float) -> None:
    """For all process groups. DeepSpeed and Ray make theirs with other timeouts, and no public call lists them."""
    for group in list(distributed_c10d._world.pg_map):
        group.set_timeout(timedelta(seconds=seconds))


def count_collectives() -> dict[str, int]:
    """By the name of each process group, how many collectives this process has entered."""
    names: dict[Any, str] = dict(distributed_c10d._world.pg_names)
    return {name: group._get_sequence_number_for_group() for group, name in names.items()}


# transformers


def enable_activation_checkpointing(model: Any) -> None:
    """transformers 5.17 calls this `gradient_checkpointing_enable`, a name that 5.27 warns of and 6 will drop."""
    # The re-entrant form would give adapters no gradient behind frozen embeddings.
    options = {"use_reentrant": False}
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable(options)
    else:
        model.gradient_checkpointing_enable(options)
    model.disable_input_require_grads()


def checkpointing_modules(model: nn.Module) -> list[Any]:
    """Those that recompute their activations. The public property has two names too, and cannot list them."""
    return [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]


@contextmanager
def placing_matrices(place: Callable[[str, Tensor, torch.dtype], nn.Parameter]) -> Iterator[None]:
    """While transformers loads, `place(name, stored, dtype)` makes each parameter that has two dimensions or more.

    `stored` is mostly still mapped from its file, so what `place` leaves alone is never read. transformers' own sharded
    loading wraps the model in FSDP first, and peft's adapters would then be left outside.
    """
    from accelerate.utils import patch_environment
    from transformers import core_model_loading as loading

    read, assign = loading._materialize_copy, loading.set_param_for_module

    def read_lazily(tensor: Any, device: Any = None, dtype: Any = None) -> Tensor:
        stored = tensor[...]
        return stored if stored.dim() > 1 and stored.is_floating_point() else read(stored, device, dtype)

    def assign_placed(model: Any, name: str, value: Tensor, *arguments: Any) -> None:
        owner, _, attribute = name.rpartition(".")
        empty = getattr(model.get_submodule(owner), attribute, None)
        if isinstance(empty, Tensor) and value.dim() > 1 and value.is_floating_point() and empty.shape == value.shape:
            value = value.detach()  # what unpacks MXFP4 hands over a parameter
            value = place(name, value, empty.dtype) if isinstance(empty, nn.Parameter) else value.to(empty.dtype)
        assign(model, name, value, *arguments)

    with (
        patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"),  # or threads would read ahead
        _replaced(loading.__name__, "_materialize_copy", read_lazily),
        _replaced(loading.__name__, "set_param_for_module", assign_placed),
    ):
        yield


def without_reserving_memory() -> AbstractContextManager[None]:
    """transformers reserves a GPU's memory before it loads, for the whole model and with its experts in 16 bits."""
    return _replaced("transformers.modeling_utils", "caching_allocator_warmup", lambda *_: None)


def after_each_weight(notify: Callable[[nn.Module, str], None]) -> AbstractContextManager[None]:
    """While transformers loads, `notify(module, name)` may replace each tensor before the next one takes up memory."""
    from transformers import core_model_loading as loading

    assign = loading.set_param_for_module

    def assign_and_notify(model: Any, name: str, *arguments: Any) -> None:
        assign(model, name, *arguments)
        owner, _, attribute = name.rpartition(".")
        if isinstance(getattr(model.get_submodule(owner), attribute, None), nn.Parameter):
            notify(model.get_submodule(owner), attribute)

    return _replaced(loading.__name__, "set_param_for_module", assign_and_notify)


def mark_as_edited(generation_config: Any) -> None:
    """Otherwise loading derives the generation config from config.json again, and loses our stop tokens."""
    generation_config._from_model_config = False


def without_video(processor_class: Any) -> Any:
    """A processor that also takes videos cannot be loaded without torchvision, although its images need none."""
    parts = [name for name in processor_class.get_attributes() if name != "video_processor"]
    return type(processor_class.__name__, (processor_class,), {"get_attributes": classmethod(lambda _: parts)})


def forget_unused_renamings(model: Any) -> None:
    """Saving undoes each renaming of weights that loading noted. Under ZeRO-3, loading also notes those that it did not
    apply, and Qwen2-VL would then be saved under names that nothing loads."""
    if noted := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [conversion for conversion in noted if conversion.was_used()]


# accelerate


def reset_accelerate_state() -> None:
    """accelerate keeps its first settings in globals, and refuses a second run in the process with other ones."""
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def without_importing_deepspeed() -> AbstractContextManager[None]:
    """Saving asks accelerate to unwrap the model, which would import DeepSpeed merely because it is installed.

    https://github.com/huggingface/transformers/pull/29933
    """
    return _replaced("accelerate.utils.other", "is_deepspeed_available", lambda: "deepspeed" in sys.modules)


# peft


def peft_ignoring_zero3() -> AbstractContextManager[None]:
    """peft's own way to read partitioned token rows assumes CUDA. The caller gathers them instead.

    https://github.com/huggingface/peft/pull/2605
    """
    return _replaced("peft.tuners.trainable_tokens.layer", "check_deepspeed_zero3_enabled", lambda: False)


@contextmanager
def adapter_switched_off(model: nn.Module) -> Iterator[None]:
    """peft's own switch also freezes the adapter's parameters, which ZeRO-3 and FSDP would then remember."""
    layers: list[Any] = [module for module in model.modules() if "_disable_adapters" in vars(module)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


# DeepSpeed


def skip_deepspeeds_shared_memory_operator() -> None:
    """On CPUs, DeepSpeed would otherwise compile an all-reduce that only inference uses."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def relink_adam_moments(zero_optimizer: Any) -> None:
    """ZeRO 1 and 2 link moments to parameters once the first group has stepped, when the second has none yet.

    Call it after the first step, or the second group's moments can be neither read nor written.
    """
    if hasattr(zero_optimizer, "_hp_optimizer_states_linked"):
        zero_optimizer._hp_optimizer_states_linked = False
        zero_optimizer._lazy_init_hp_params_optimizer_state()


_BORROW_WEIGHTS = (
    "ParamWrapper",
    "TrainableTokensWrapper",
    "ModulesToSaveWrapper",
    "Experts",
    "Router",
    "Mixer",
    "GatedDeltaNet",
)


def declare_borrowed_weights(model: nn.Module) -> None:
    """Some modules read their children's weights without calling them, so ZeRO-3 would not gather those.

    peft also moves the weights of fused experts and their routers into children, for the length of each forward.
    https://deepspeed.readthedocs.io/en/latest/zero3.html#registering-external-parameters
    """
    import deepspeed

    for module in model.modules():
        has_bare_factors = any(getattr(module, name, None) for name in ("lora_magnitude_vector", "lora_embedding_A"))
        if type(module).__name__.endswith(_BORROW_WEIGHTS) or has_bare_factors:
            for parameter in module.parameters():
                deepspeed.zero.register_external_parameter(module, parameter)


@contextmanager
def discovering_borrowed_weights(model: nn.Module) -> Iterator[None]:
    """ZeRO-3 finds other such modules by itself, such as nn.MultiheadAttention, but only inside its own forward."""
    tables: list[Any] = [module._parameters for module in model.modules() if hasattr(module._parameters, "_in_forward")]
    for table in tables:
        table._in_forward = True
    try:
        yield
    finally:
        for table in tables:
            table._in_forward = False


@contextmanager
def without_zero3_hooks(model: nn.Module) -> Iterator[None]:
    """They would partition gathered weights again after each module, and they insist that all ranks run alike."""
    tables = [table for module in model.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
    before = [dict(table) for table in tables]
    for table in tables:
        for key in [key for key, hook in table.items() if getattr(hook, "__module__", "").startswith("deepspeed.")]:
            del table[key]
    try:
        yield
    finally:
        for table, hooks in zip(tables, before, strict=True):
            table.clear()
            table.update(hooks)


# bitsandbytes


def import_bitsandbytes_offline() -> None:
    """peft imports it whenever it is installed. On some CPUs that import runs a kernel fetched from the hub."""
    if "bitsandbytes" in sys.modules or find_spec("bitsandbytes") is None:
        return
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels = modules.get("kernels")
    modules["kernels"] = None  # makes importing it fail
    try:
        import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels is not None:
            modules["kernels"] = kernels


def keep_4bit_weights_trainable(model: nn.Module) -> None:
    """On some CPUs, a first evaluation would repack the 4-bit weights for good, into a form made for inference.

    That form also fails on a layer whose width is no multiple of the block size.
    """
    for module in model.modules():
        if "support_avx512bf16_for_cpu" in vars(module):
            vars(module)["support_avx512bf16_for_cpu"] = False
