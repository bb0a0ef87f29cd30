"""Picks the backend that the settings ask for, importing no other."""

from importlib.util import find_spec

from trainloop.backends.base import Backend
from trainloop.backends.ddp import DataParallel
from trainloop.config import Config
from trainloop.errors import UsageError


def choose_backend(config: Config, world_size: int) -> type[Backend]:
    if config.ds_config is not None:
        if find_spec("deepspeed") is None:
            raise UsageError(
                "DeepSpeed is not installed. On Linux: pip install 'deepspeed>=0.20.3,<0.21'. Or use --fsdp."
            )
        from trainloop.backends.deepspeed import DeepSpeed

        return DeepSpeed
    if config.fsdp:
        from trainloop.backends.fsdp import FullySharded

        return FullySharded
    return DataParallel if world_size > 1 else Backend
