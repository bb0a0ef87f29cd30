"""The entry point: `python -m trainloop.finetune`, under any launcher or none."""

import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainloop.backends.environment import find_position, processes_to_start
from trainloop.backends.launcher import launch_ranks
from trainloop.config import Config
from trainloop.errors import EXIT_INTERRUPTED, UsageError, report
from trainloop.flags import config_from_dict, parse_config
from trainloop.signals import handling


def training_function(config: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Train in this process, as one rank if a launcher started it. Returns the content of summary.json."""
    started = time.monotonic()
    config = replace(config) if isinstance(config, Config) else config_from_dict(config)
    if (count := processes_to_start(config)) > 1:
        raise UsageError(f"num_devices={count} needs processes of its own: run `trainloop finetune -nd {count} ...`.")
    if (
        "allocator" in config.techniques
        and "torch" not in sys.modules
        and Path("/sys/kernel/mm/transparent_hugepage").exists()
    ):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for tensors; torch reads this only once
    from trainloop.run import Run  # late, so that a mistake in the settings does not wait for torch

    return Run(config, started).execute()


def main(argv: Sequence[str] | None = None) -> int:
    flags = sys.argv[1:] if argv is None else argv
    try:
        # Until training starts there is nothing to save, so any signal to stop acts as Ctrl-C does.
        with handling(signal.default_int_handler):
            config = parse_config(flags)
            if (count := processes_to_start(config)) > 1:
                return launch_ranks(count, flags)
            return EXIT_INTERRUPTED if training_function(config)["status"] == "interrupted" else 0
    except (Exception, KeyboardInterrupt) as error:
        return report(error)


def exit_with(status: int) -> None:
    if status and find_position():  # tearing the process group down would wait for ranks that are gone
        sys.stdout.flush()
        os._exit(status)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        distributed.destroy_process_group()
    sys.exit(status)


if __name__ == "__main__":
    exit_with(main())
