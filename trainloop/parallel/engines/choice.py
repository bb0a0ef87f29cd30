"""Picks the engine that the settings ask for, importing no other."""

from importlib.util import find_spec

from trainloop.config.groups import HardwareSettings
from trainloop.errors import UsageError
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.engines.ddp import DataParallel


def choose_engine(hardware: HardwareSettings, world_size: int) -> type[Engine]:
    if hardware.ds_config is not None:
        if find_spec("deepspeed") is None:
            raise UsageError(
                "DeepSpeed is not installed. On Linux: pip install 'deepspeed>=0.20.3,<0.21'. Or use --fsdp."
            )
        from trainloop.parallel.engines.deepspeed import DeepSpeed

        return DeepSpeed
    if hardware.fsdp:
        from trainloop.parallel.engines.fsdp import FullySharded

        return FullySharded
    return DataParallel if world_size > 1 else Engine
