"""A device that computes on the CPU by a GPU's rules: it does not mix with CPU tensors, and the host has to read it.

Importing this registers it for the rest of the process.
"""

import traceback
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKey.CPU
ONLY_CHANGE_METADATA = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]
TAKE_CPU_INDICES = (aten.index, aten.index_put_, aten._index_put_impl_)
# A copy to a GPU waits for it too, except for these.
WITHOUT_WAITING = ["models/fast/batch.py:move", "models/fast/batch.py:to_device", "parallel/engines/base.py:to_device"]
WITHOUT_WAITING += ["models/classifier/unpadding.py:<genexpr>"]

reads = []  # for each time that the host has waited for the device, where it did


class Backend:
    is_initialized = is_available = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    manual_seed_all = staticmethod(lambda seed: None)  # it draws from the CPU's generator
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])


_setup_privateuseone_for_python_backend("standin", Backend())
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # so that tied weights stay tied, as on a GPU
torch.accelerator.synchronize = lambda device=None: None
DEVICE = torch.device("standin", 0)


def is_ours(value):
    return isinstance(value, torch.Tensor | torch.device) and getattr(value, "device", value).type == DEVICE.type


def point_at(tensor, cpu):
    """Makes `tensor` show the memory of `cpu`."""
    memory = cpu.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.memory = memory
    place = storage, cpu.storage_offset(), cpu.shape, cpu.stride()
    aten.set_.source_Storage_storage_offset._op_dk(CPU_KERNEL, tensor, *place)
    return tensor


def from_cpu(value):
    if not isinstance(value, torch.Tensor):
        return value
    return point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def to_cpu(value):
    """It shares the memory."""
    if not is_ours(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    place = value.untyped_storage().memory, value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(*place)


def where():
    frames = [frame for frame in traceback.extract_stack() if "/trainloop/" in frame.filename]
    return f"{frames[-1].filename.rpartition('/trainloop/')[2]}:{frames[-1].name}" if frames else ""


def waits_for_values(operator, args):
    if operator.overloadpacket in TAKE_CPU_INDICES:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def run_on_cpu(operator, *args, **kwargs):
    operands = (args[0], args[2:]) if operator.overloadpacket in TAKE_CPU_INDICES else (args, kwargs)
    if any(isinstance(each, torch.Tensor) and each.is_cpu and each.dim() for each in tree_leaves(operands)):
        raise RuntimeError(f"{operator} expects all tensors to be on the same device, but one is on the CPU.")
    if waits_for_values(operator, args):
        reads.append(where())

    cpu_args, cpu_kwargs = tree_map(to_cpu, (args, kwargs))
    # By its name, since a number arrives here where the overload has a tensor.
    result = operator.overloadpacket(*cpu_args, **cpu_kwargs)
    pairs = zip(tree_leaves((cpu_args, cpu_kwargs)), tree_leaves((args, kwargs)), strict=True)
    given = {id(cpu): ours for cpu, ours in pairs if isinstance(ours, torch.Tensor)}

    def back(value):
        if id(value) not in given:
            return from_cpu(value)
        ours = given[id(value)]
        return ours if ours.shape == value.shape else point_at(ours, value)  # an `out` may have grown

    return tree_map(back, result)


def copy(source, target, non_blocking=False):
    if target.is_cpu or (source.is_cpu and where() not in WITHOUT_WAITING):
        reads.append(where())
    to_cpu(target).copy_(to_cpu(source))
    return target


_all, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_all.fallback(run_on_cpu, "PrivateUse1")
_aten.impl("_copy_from", copy, "PrivateUse1")
_aten.impl("convolution_overrideable", partial(run_on_cpu, aten.convolution.default), "PrivateUse1")
for _name in ONLY_CHANGE_METADATA:
    _view = getattr(aten, _name).default
    _aten.impl(_name, lambda *args, view=_view: view._op_dk(CPU_KERNEL, *args), "PrivateUse1")
