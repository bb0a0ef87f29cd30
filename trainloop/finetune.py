"""The entry point: `python -m trainloop.finetune`, under any launcher or none."""

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainloop.backends.environment import find_position, processes_to_start
from trainloop.backends.launcher import launch_ranks
from trainloop.config import Config, read_json_object
from trainloop.errors import EXIT_INTERRUPTED, EXIT_USAGE, TrainingError, UsageError, report
from trainloop.flags import config_from_dict, parse_config
from trainloop.signals import handling


def train(**settings: Any) -> dict[str, Any]:
    """Fine-tune, with the command's flags as keyword arguments. Returns the content of summary.json."""
    return training_function(settings)


def training_function(config: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Train in this process, as one rank if a launcher started it, or else start `num_devices` ranks.

    Returns the content of summary.json."""
    started = time.monotonic()
    config = replace(config) if isinstance(config, Config) else config_from_dict(config)
    if (count := processes_to_start(config)) > 1:
        return _train_on_own_ranks(config, count)
    if (
        "allocator" in config.techniques
        and "torch" not in sys.modules
        and Path("/sys/kernel/mm/transparent_hugepage").exists()
    ):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for tensors; torch reads this only once
    from trainloop.run import Run  # late, so that a mistake in the settings does not wait for torch

    return Run(config, started).execute()


def _train_on_own_ranks(config: Config, count: int) -> dict[str, Any]:
    if config.task.startswith("__main__:"):
        raise UsageError("Other processes cannot import a task from a notebook or a script. Move it into a module.")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "settings.json")
        file.write_text(json.dumps({name: getattr(config, name) for name in config.explicit}))
        status = launch_ranks(count, ["--config", str(file)])
    path = Path(config.output_dir).expanduser() / "summary.json"
    summary = read_json_object(path) if path.exists() else {}
    if status not in (0, EXIT_INTERRUPTED):
        raise (UsageError if status == EXIT_USAGE else TrainingError)(
            summary.get("error", "The run failed; see its log.")
        )
    return summary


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
