"""Compiles a model's blocks, each whole. All layers of a kind share the result, for packs of any size."""

import inspect
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainloop.errors import describe
from trainloop.models.fast.kernels import swap_forward
from trainloop.models.miniature import text_layers

logger = logging.getLogger(__name__)

MOST_VARIANTS = 64  # of one class of block in a process, which may train many models. A run needs one for each kind.
OPTIONS: dict[str, Any] = {
    "shape_padding": False,  # it would choose by a timing
    "triton.mix_order_reduction": False,  # it would compile again for packs on the other side of some size
}


class Compiler:
    """Runs blocks compiled, until the compiler fails on one. A block gets it as the keyword argument `compiler`."""

    def __init__(self, falls_back: bool = True) -> None:
        self.falls_back = falls_back
        self.has_failed = False

    def run(self, block: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """In training."""
        if not (hidden.requires_grad or _trains(block)):
            return block.replaces.forward(block, hidden, *args, **kwargs)
        if not hidden.requires_grad:  # or the first layer would be compiled apart
            hidden = hidden.detach().requires_grad_()
        bounds = [(tensor, 0) for tensor in kwargs["row_bounds"] if tensor is not None]
        return self.run_compiled(block, hidden, args, kwargs, bounds)

    def run_compiled(
        self,
        block: Any,
        hidden: Tensor,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        variable: list[tuple[Tensor, int]],
    ) -> Any:
        """`variable` lists the axes whose size may change, besides that of the tokens."""
        if self.has_failed:
            return block.replaces.forward(block, hidden, *args, **kwargs)
        for tensor in [hidden, *tree_leaves(kwargs.get("position_embeddings")), kwargs.get("position_ids")]:
            if tensor is not None and tensor.shape[:2] == hidden.shape[:2]:
                variable.append((tensor, 1))
        for tensor, axis in variable:
            torch._dynamo.mark_dynamic(tensor, axis)
        try:
            return _compiled(block.replaces)(block, hidden, *args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            if not self.falls_back:
                raise
            self.has_failed = True
            logger.warning("Going on without compiling, which fails with %s", describe(error).splitlines()[0])
        return block.replaces.forward(block, hidden, *args, **kwargs)


def compile_blocks(model: Any) -> None:
    """Only a block's forward is compiled. Recomputation and FSDP's hooks stay around it."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, MOST_VARIANTS)
    torch._dynamo.config.optimize_ddp = False  # it cuts a block where DDP would reduce, and we reduce afterwards
    for block in text_layers(model):
        swap_forward(block, _block_forward)


def keep_compiled_code_in(folder: Path) -> None:
    """Unless the user has chosen a place. torch's own is a temporary folder, which a node forgets between jobs."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    has_spaces = " " in str(folder.absolute())  # torch would not quote it for the C++ compiler
    if cache_dir() == default_cache_dir() and not has_spaces:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder.absolute())


@contextmanager
def restoring_the_compiler() -> Iterator[None]:
    """The two functions above change its settings, which the user's own `torch.compile` reads too."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    config = torch._dynamo.config
    with (
        config.patch(recompile_limit=config.recompile_limit, optimize_ddp=config.optimize_ddp),
        patch_environment(TORCHINDUCTOR_CACHE_DIR=cache_dir()),
    ):
        yield


def _block_forward(self: Any, *args: Any, compiler: Compiler | None = None, **kwargs: Any) -> Any:
    if compiler is None:
        return self.replaces.forward(self, *args, **kwargs)
    return compiler.run(self, *args, **kwargs)


@cache
def _compiled(kind: Any) -> Callable[..., Any]:
    """Matrix products stay with cuBLAS, as nothing asks for `max_autotune`."""
    # Without transformers' wrapper, or switching recomputation on would compile again. Our class has its own.
    return torch.compile(inspect.unwrap(kind.forward), fullgraph=True, options=OPTIONS)


def _trains(block: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in block.parameters())
