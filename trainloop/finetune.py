"""The entry point: `python -m trainloop.finetune`, under any launcher or none."""

import gc
import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainloop.config.config import Config
from trainloop.config.files import read_json_object
from trainloop.config.flags import config_from_dict, parse_config
from trainloop.data.missing import refuse_missing_files
from trainloop.errors import EXIT_INTERRUPTED, EXIT_USAGE, TrainingError, UsageError, flush_output, report
from trainloop.parallel.environment import find_position, processes_to_start, spin_briefly_if_busy
from trainloop.parallel.launcher import garbage_collection_paused, launch_ranks, tell_launcher
from trainloop.processes import handling
from trainloop.result import Result
from trainloop.user_code import HAS_GIVEN_UP

SECONDS_TO_EXIT = 5.0


def train(
    *,
    model: Any = None,
    tokenizer: Any = None,
    train_data: Any = None,
    test_data: Any = None,
    callbacks: Sequence[Callable[[dict[str, Any]], Any]] | None = None,
    **settings: Any,
) -> Result:
    """Fine-tune, with the command's flags as keyword arguments. Ctrl-C saves, and then raises KeyboardInterrupt.

    model: a transformers or peft model, instead of `model_name`. It is trained in place.
    tokenizer: used instead of the model's own.
    train_data, test_data: a list of dicts, a `datasets.Dataset` or a DataFrame, instead of `train_path`, `test_path`.
    callbacks: functions that get each event of metrics.jsonl as a dict, on rank 0. Returning "stop" ends the run.
    """
    objects = {
        "model": model,
        "tokenizer": tokenizer,
        "train_data": train_data,
        "test_data": test_data,
        "callbacks": callbacks,
    }
    return training_function(settings | objects)


def training_function(config: Config | Mapping[str, Any]) -> Result:
    """Train in this process, as one rank if a launcher started it, or else start `num_devices` ranks."""
    started = time.monotonic()
    if not isinstance(config, Config):
        config = config_from_dict(config)
    summary, got_ctrl_c = _run(config, started)
    if got_ctrl_c:  # or the caller would go on, with its next run or with half a model
        raise KeyboardInterrupt
    return Result(summary, config)


def _run(config: Config, started: float) -> tuple[dict[str, Any], bool]:
    """The content of summary.json, and whether Ctrl-C was pressed."""
    count = processes_to_start(config.hardware)
    if config.optim.find_lr:
        from trainloop.sweep.learning_rate import with_found_rate

        config = with_found_rate(config)
    if count > 1:
        return _train_on_own_ranks(config, count)
    if "allocator" in config.hardware.techniques:
        _ask_for_huge_pages()
    spin_briefly_if_busy()
    with garbage_collection_paused():
        from trainloop.training.run import Run  # late, so that a mistake in the settings does not wait for torch

    run = Run(config, started)
    return run.execute(), run.got_ctrl_c


def _ask_for_huge_pages() -> None:
    """torch reads this only once, as it is imported."""
    if "torch" not in sys.modules and Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _train_on_own_ranks(config: Config, count: int) -> tuple[dict[str, Any], bool]:
    if objects := config.objects.given():
        raise UsageError(
            f"num_devices={count} starts other processes, which cannot get Python objects: {', '.join(objects)}. "
            "Give names and paths instead, or start your script with torchrun or `accelerate launch`, so that each "
            "process builds its own."
        )
    if config.model.task.startswith("__main__:"):
        raise UsageError("Other processes cannot import a task from a notebook or a script. Move it into a module.")
    path = Path(config.run.output_dir).expanduser() / "summary.json"
    earlier = _written_at(path)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "settings.json")
        file.write_text(json.dumps(config.explicit_settings()))
        status, message, got_ctrl_c = launch_ranks(count, ["--config", str(file)])
    if status not in (0, EXIT_INTERRUPTED):
        raise UsageError(message) if status == EXIT_USAGE else TrainingError(message)
    if status == EXIT_INTERRUPTED and _written_at(path) == earlier:  # before training began
        raise KeyboardInterrupt
    return read_json_object(path), got_ctrl_c


def _written_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def main(argv: Sequence[str] | None = None) -> int:
    flags = sys.argv[1:] if argv is None else argv
    try:
        # Until training starts there is nothing to save, so any signal to stop acts as Ctrl-C does.
        with handling(signal.default_int_handler):
            config = parse_config(flags)
            if find_position() is None:  # a rank fails together with the others, once it has joined them
                refuse_missing_files(config.settings())
            count = processes_to_start(config.hardware)
            if count > 1 and not config.optim.find_lr:
                return launch_ranks(count, flags).status
            summary, _ = _run(config, time.monotonic())
            return EXIT_INTERRUPTED if summary["status"] == "interrupted" else 0
    except (Exception, KeyboardInterrupt) as error:
        tell_launcher(error)
        return report(error)


def exit_with(status: int) -> None:
    status = flush_output(status)
    if status and find_position():  # tearing the process group down would wait for ranks that are gone
        os._exit(status)
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        distributed.destroy_process_group()
    if HAS_GIVEN_UP.is_set():  # Python waits for the threads of a pool, in which that call may still hang
        last_resort = threading.Timer(SECONDS_TO_EXIT, os._exit, [status])
        last_resort.daemon = True
        last_resort.start()
    gc.freeze()  # or the interpreter would walk through all of the libraries' objects as it shuts down
    sys.exit(status)


if __name__ == "__main__":
    exit_with(main())
