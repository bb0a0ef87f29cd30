"""Refuses settings that are out of range, or that do not fit together."""

import datetime
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainloop.config.expressions import parse_condition, parse_prompt_template
from trainloop.config.groups import OPTIMIZERS, TECHNIQUES, TRACKERS, DataSettings
from trainloop.config.migrations import EARLIER_DEFAULTS
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks import SETTINGS, TASK_GROUPS, settings_with, spec_of
from trainloop.config.tasks.shared import Settings
from trainloop.errors import UsageError, suggest

_EXCLUDE_EACH_OTHER = [
    ("resume", "overwrite"),
    ("private", "start_from"),
    ("private", "validation_size"),
    ("ds_config", "fsdp"),
    ("test_path", "test_size"),
    ("prompt_field", "prompt_template"),
    ("label_columns", "label_field"),
    ("unfreeze", "lora"),
    ("load_in_4bit", "ds_config"),
    *(("streaming", name) for name in ("test_size", "validation_size", "train_ratios", "drop_duplicates")),
]


def refuse_other_tasks_settings(task: str, values: Mapping[str, Any]) -> None:
    spec = spec_of(task)
    other_groups = [group for group in TASK_GROUPS if group not in spec.groups]
    for name in [*names_in(*other_groups), *spec.refuses]:
        default = SETTINGS[name].default
        if name in values and values[name] not in (default, EARLIER_DEFAULTS.get(name, default)):
            raise UsageError(f"{flag(name)} has no effect with --task {task}. Drop it, or choose another task.")


def check_config(config: Settings) -> None:
    settings = config.settings()
    for name, value in settings.items():
        _check_declared_range(name, value)
    _check_further_ranges(config)
    _check_choices("without", config.hardware.without, TECHNIQUES)
    _check_choices("report_to", config.run.report_to, TRACKERS)
    _check_one_number_per_set(config.data)
    _check_text_settings(config.data)
    _check_optimizer(config)
    if config.run.start_from and config.run.output_dir:
        _check_branch(Path(config.run.start_from), Path(config.run.output_dir))
    if config.data.streaming:
        _check_streaming(config)

    for first, second in _EXCLUDE_EACH_OTHER:
        if settings[first] and settings[second]:
            raise UsageError(f"{flag(first)} and {flag(second)} exclude each other. Drop one of them.")
    if config.model.load_in_4bit and config.hardware.mx == "fp8":
        raise UsageError("--mx fp8 cannot run the layers of --load-in-4bit. Use --mx bf16, or drop --load-in-4bit.")
    if config.hardware.fsdp and config.hardware.mx in ("fp16", "fp8"):
        raise UsageError(f"--fsdp does not support --mx {config.hardware.mx}. Use --mx bf16, or --ds-config zero3.")
    if config.hardware.sequence_parallel > 1 and "packing" not in config.hardware.techniques:
        raise UsageError("--sequence-parallel needs packed rows. Drop --no-fast-path and --without packing.")
    if config.data.group_by and config.data.split_by != "input":
        raise UsageError("This stored run has a split of its own, which would not follow --group-by. Start a new run.")
    has_test_rows = config.data.test_path or config.data.test_size or config.data.validation_size
    for name in settings_with("needs_test_rows"):
        if settings[name] and not has_test_rows:
            raise UsageError(f"{flag(name)} needs rows to evaluate. Add --test-path or --test-size.")
    spec_of(config.model.task).check(config)


def _check_declared_range(name: str, value: Any) -> None:
    if value is None:
        return
    declared = SETTINGS[name].metadata
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError(f"{flag(name)} is {value}. Give a finite number.")
    if declared["minimum"] is not None and value < declared["minimum"]:
        raise UsageError(f"{flag(name)} is {value}. It must be at least {declared['minimum']}.")
    if declared["is_share"] and value > 1:
        raise UsageError(f"{flag(name)} is {value}. Give a share between 0 and 1.")
    if value == "" or value == [] or (isinstance(value, list) and "" in value):
        raise UsageError(f"{flag(name)} is empty. Give it a value.")


def _check_further_ranges(config: Settings) -> None:
    optim, test_size = config.optim, config.data.test_size
    if optim.seed >= 2**32:
        raise UsageError(f"--seed is {optim.seed}. It must be below 2**32.")
    if optim.lr <= 0:
        raise UsageError(f"--lr is {optim.lr}. It must be above 0.")
    if optim.min_lr > optim.lr:
        raise UsageError(f"--min-lr {optim.min_lr} is above --lr {optim.lr}. Lower it.")
    if optim.adam_betas and (len(optim.adam_betas) != 2 or not all(0 <= beta < 1 for beta in optim.adam_betas)):
        raise UsageError(f"--adam-betas is {optim.adam_betas}. Give two numbers from 0 to below 1, as in 0.9 0.95.")
    if test_size is not None and not 0 < test_size < 1:
        raise UsageError(f"--test-size is {test_size}. Give a share between 0 and 1, such as 0.1.")
    if config.data.ctx_len == 1:
        raise UsageError("--ctx-len is 1. It must be at least 2, or 0 for the model's limit.")
    if not config.run.max_seconds > 0:
        raise UsageError(f"--max-time is {config.run.max_time}. It must be above 0.")


def _check_optimizer(config: Settings) -> None:
    name, hardware = config.optim.optimizer, config.hardware
    if name != "<optimizer>":
        _check_choices("optimizer", [name], OPTIMIZERS)
    elif not ("lr" in config.explicit or config.optim.find_lr):
        raise UsageError("The default rates are AdamW's. With optimizer=, give train() an lr= too.")
    elif constants := config.changed(["adam_betas", "adam_eps"]):
        raise UsageError(f"{flag(constants[0])} does not reach optimizer=. Set it in that function instead.")
    if name != "adamw" and hardware.ds_config:
        raise UsageError(
            f"DeepSpeed flattens all weights, and runs only AdamW. Drop --ds-config, or the optimiser {name}."
        )
    if name not in ("adamw", "muon") and hardware.fsdp:
        raise UsageError(f"--fsdp cannot shard the state of the optimiser {name}. Drop it, or use adamw or muon.")


def _check_branch(checkpoint: Path, output: Path) -> None:
    checkpoint, output = checkpoint.expanduser().resolve(), output.expanduser().resolve()
    parent = checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else checkpoint
    if output.is_relative_to(parent):
        raise UsageError(f"A branch never writes into {parent}, which it starts from. Choose another --output-dir.")


def _check_streaming(config: Settings) -> None:
    if not spec_of(config.model.task).streams:
        raise UsageError(f"--task {config.model.task} needs all rows before it starts. Drop --streaming.")
    if not (config.optim.max_steps or config.run.as_test):
        raise UsageError("A stream's length is not known, so --streaming needs --max-steps. Add it.")


def _check_text_settings(data: DataSettings) -> None:
    if data.prompt_template:
        parse_prompt_template(data.prompt_template)
    for condition in data.where or []:
        parse_condition(condition)
    if data.encoding:
        check_encoding(data.encoding)
    if data.chat_date:
        try:
            datetime.date.fromisoformat(data.chat_date)
        except ValueError:
            raise UsageError(f"--chat-date is {data.chat_date}. Write a day as YYYY-MM-DD.") from None


def check_encoding(name: str) -> None:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise UsageError(f"--encoding {name} is not known. Give a name such as cp1252, latin-1 or shift_jis.") from None


def _check_choices(name: str, values: list[str] | None, known: tuple[str, ...]) -> None:
    for value in values or []:
        if value not in known:
            raise UsageError(f"{flag(name)} does not know {value}.{suggest(value, known)} Use: {', '.join(known)}.")


def _check_one_number_per_set(data: DataSettings) -> None:
    sets = len(data.train_path or [])
    for name, values, largest, wanted in [
        ("train_weights", data.train_weights, 1e300, "above 0"),
        ("train_ratios", data.train_ratios, 1, "above 0 and up to 1"),
    ]:
        if values and (len(values) != sets or not all(0 < value <= largest for value in values)):
            raise UsageError(f"{flag(name)} needs one number {wanted} for each of the {sets} training sets.")
