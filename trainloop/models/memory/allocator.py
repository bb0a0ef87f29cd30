"""Handing memory back, and keeping it."""

import ctypes
import gc
import os
import platform

import torch

from trainloop.processes import signals_deferred

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3  # from glibc's malloc.h


def release_memory() -> None:
    with signals_deferred():  # Python ignores a KeyboardInterrupt that is raised in a __del__
        gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stop glibc from handing each large freed tensor back to the kernel, only to fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # what loading left behind
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
        libc.mallopt(_M_MXFAST, 0)  # fast bins keep freed tensors from merging, and the heap then grows by a third


def return_freed_memory() -> None:
    """Slower, but the process then holds hardly more than its tensors."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**18)


def use_expandable_segments(device: torch.device) -> None:
    """Packs differ in size, and CUDA's allocator would otherwise keep a set of blocks for each."""
    if "PYTORCH_ALLOC_CONF" in os.environ or "PYTORCH_CUDA_ALLOC_CONF" in os.environ:  # the user has chosen
        return
    if "microsoft" in platform.release().lower():  # WSL's driver fails on them, and not always at once
        return
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        torch.empty(2**25, dtype=torch.uint8, device=device)
    except RuntimeError:  # a virtual GPU may lack the driver calls
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
