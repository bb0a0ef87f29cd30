"""Every setting, in small typed groups. Imports no torch, so that --help and typos answer at once."""

import glob
import json
import math
import re
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from trainloop.errors import UsageError, suggest

# What --without can switch off. None of them changes the result.
TECHNIQUES = (
    "packing",
    "chunked_head",
    "shared_prefixes",
    "folded_lora",
    "fused_norm",
    "onednn",
    "blocked_attention",
    "varlen",
    "liger",
    "allocator",
)
# How rows are encoded. They key the token cache, and an export records them for `evaluate` and `generate`.
ENCODING_SETTINGS = ("task", "task_options", "prompt_field", "completion_field", "ctx_len", "train_on", "text_rows")
TRACKERS = ("tensorboard", "wandb", "mlflow")


def setting(
    default: Any, help: str, *, short: str | None = None, minimum: float | None = None, shapes_run: bool = False
) -> Any:
    """Declare a setting. One that `shapes_run` changes the result, so a resume compares it with the checkpoint's."""
    metadata = {"help": help, "short": short, "minimum": minimum, "shapes_run": shapes_run}
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(kw_only=True)
class ModelSettings:
    """Model"""

    model_name: str = setting(MISSING, "A hub name or a folder.")
    task: str = setting("lm", "The objective: lm, or your own as module:Class or file.py:Class.")
    task_options: dict[str, Any] | None = setting(None, "A JSON object for your own task to read.", shapes_run=True)
    lora: bool = setting(
        False, "Train a LoRA adapter, set up by ./lora_configs/lora.json or else the packaged copy.", shapes_run=True
    )
    lora_config: str | dict[str, Any] | None = setting(
        None,
        "A JSON file of peft LoRA options, a packaged preset's name, or the options themselves. Implies --lora.",
        shapes_run=True,
    )
    init_adapter: str | None = setting(
        None, "Start from this adapter, with its LoRA config and tokens. Implies --lora."
    )
    load_in_4bit: bool = setting(False, "QLoRA: hold the base model in 4 bits. Implies --lora.", shapes_run=True)
    unfreeze: list[str] | None = setting(
        None, "Train only what these glob patterns name, such as '*.mlp.up_proj'.", shapes_run=True
    )
    special_token_path: str | None = setting(None, 'A JSON file {"tokens": [...]} of tokens to add and train.')
    router_aux_loss_coef: float | None = setting(
        None, "Weight of a mixture of experts' balancing loss. Default: the model's own.", minimum=0, shapes_run=True
    )
    trust_remote_code: bool = setting(False, "Run code that comes with the model.")


@dataclass(kw_only=True)
class DataSettings:
    """Data"""

    train_path: list[str] = setting(MISSING, "Training rows: files, folders, globs or hub data sets.")
    train_weights: list[float] | None = setting(
        None, "Each training set's share of the rows drawn. Default: by size.", shapes_run=True
    )
    test_path: list[str] | None = setting(None, "Evaluation rows. Several sets each get a loss; NAME=PATH names one.")
    test_size: float | None = setting(
        None, "Share of the training rows to split off for evaluation, between 0 and 1.", shapes_run=True
    )
    prompt_field: str | None = setting(None, "The column that holds the prompt, such as question.")
    completion_field: str | None = setting(None, "The column that holds the scored text, such as answer.")
    ctx_len: int | None = setting(
        None, "Longest example in tokens. Default: 2048 or the model's limit, whichever is less.", minimum=2
    )
    chat_template: str | None = setting(None, "A Jinja file to use instead of the model's chat template.")
    train_on: Literal["all_turns", "last_turn"] = setting("all_turns", "Which of the assistant's turns are scored.")
    text_rows: Literal["line", "paragraph", "file"] = setting("line", "What makes one row of a plain text file.")
    skip_bad_rows: bool = setting(False, "List rows that cannot be used and leave them out, instead of stopping.")
    cache_dir: str | None = setting(None, "Where tokenised rows are kept. Default: inside the datasets cache.")


@dataclass(kw_only=True)
class BatchSettings:
    """Batches"""

    batch_size_per_device: int = setting(16, "Rows per device; the most in one micro-batch.", short="-bs", minimum=1)
    grad_accum: int = setting(1, "Rows per update are -bs x this x processes.", minimum=1)
    global_batch_size: int | None = setting(
        None, "Rows per update, set directly; -bs is then only a cap on a micro-batch.", minimum=1, shapes_run=True
    )
    eval_batch_size_per_device: int = setting(64, "A cap on an evaluation batch; never changes a metric.", minimum=1)
    token_budget: int | None = setting(
        None, "Tokens per micro-batch; never changes the result. Default: from the device's memory.", minimum=1
    )


@dataclass(kw_only=True)
class OptimizerSettings:
    """Optimisation"""

    num_epochs: int = setting(1, "Passes over the training rows.", minimum=1)
    max_steps: int | None = setting(None, "Length of the run and of the schedule, in updates.", minimum=1)
    lr: float | None = setting(None, "Peak learning rate. Default: 5e-6, or 2e-4 with LoRA.", shapes_run=True)
    lr_scheduler: Literal["linear", "cosine", "constant"] = setting(
        "linear", "How the rate falls after warm-up.", shapes_run=True
    )
    warmup_steps: int = setting(10, "The update at which the rate reaches its peak.", minimum=0, shapes_run=True)
    min_lr: float = setting(0.0, "The rate that warm-up starts from and decay heads for.", minimum=0, shapes_run=True)
    weight_decay: float = setting(0.0, "AdamW's decay; biases and norms get none.", minimum=0, shapes_run=True)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm; 0 is off.", minimum=0, shapes_run=True)
    max_skipped_updates: int = setting(10, "Fail after this many non-finite gradients in a row.", minimum=1)
    seed: int = setting(42, "Fixes the order of rows, new weights and dropout.", minimum=0, shapes_run=True)


@dataclass(kw_only=True)
class HardwareSettings:
    """Hardware"""

    num_devices: int | None = setting(
        None, "Start this many local processes. Under a launcher it must agree with it.", short="-nd", minimum=1
    )
    mx: Literal["auto", "no", "fp16", "bf16", "fp8"] = setting(
        "auto", "Mixed precision. auto is bf16 where the hardware is fast at it, else no.", shapes_run=True
    )
    ds_config: str | dict[str, Any] | None = setting(
        None, "Use DeepSpeed: a JSON file, a preset such as zero2 or zero3_offload, or the config itself."
    )
    fsdp: bool = setting(False, "Shard the model with FSDP2.")
    no_grad_ckpt: bool = setting(False, "Never recompute activations. By default they are when memory needs it.")
    memory_limit: float | None = setting(
        None, "GB that one rank should stay within. Default: its device's memory.", minimum=0.001
    )
    no_fast_path: bool = setting(False, "Use padded batches and the model's own forward.")
    without: list[str] | None = setting(None, f"Parts of the fast path to switch off: {', '.join(TECHNIQUES)}.")
    compile: bool = setting(False, "Compile the norms and the MLPs' gates. It needs a C++ compiler or Triton.")
    tf32: bool = setting(False, "On a GPU, round fp32 products to TF32: faster, and no longer exact.", shapes_run=True)
    collective_timeout: float = setting(1800.0, "Seconds that a rank waits for the others in an update.", minimum=1)


@dataclass(kw_only=True)
class RunSettings:
    """Evaluating, saving and stopping"""

    output_dir: str = setting(MISSING, "Where everything is written.")
    eval_steps: int | None = setting(None, "Evaluate every N updates, besides each epoch's end.", minimum=1)
    eval_at_start: bool = setting(False, "Also evaluate before the first update.")
    save_steps: int | None = setting(None, "Save every N updates, besides each epoch's end.", minimum=1)
    save_minutes: float = setting(30.0, "Save when this long has passed without a save; 0 is off.", minimum=0)
    num_checkpoints_to_keep: int | None = setting(
        None, "Keep the N best by evaluation, plus the newest. Default: all.", minimum=1
    )
    stop_perplexity: float = setting(0.0, "Stop after an evaluation below this; 0 is off.", minimum=0)
    patience: int | None = setting(None, "Stop after this many evaluations without a new best.", minimum=1)
    export_best: bool = setting(False, "Export the best evaluated step instead of the last.")
    num_samples: int = setting(0, "Answer this many prompts of each test set at every evaluation.", minimum=0)
    max_new_tokens: int = setting(64, "The longest such answer.", minimum=1)
    report_to: list[str] | None = setting(None, f"Also log to any of: {', '.join(TRACKERS)}.")
    profile: bool = setting(False, "Trace a few updates into profile.json, and list the costliest operators.")
    max_time: str | float | None = setting(None, "Save and exit 75 after this long: seconds, 90m, 12h, 2d or HH:MM:SS.")
    as_test: bool = setting(False, "A smoke run: one update, one evaluation batch, a checkpoint and an export.")
    resume: bool = setting(False, "Go on from the newest checkpoint in the output folder, if there is one.")
    allow_changes: bool = setting(False, "With --resume, go on although data or settings differ from the checkpoint's.")
    overwrite: bool = setting(False, "Replace what trainloop wrote in the output folder.")


GROUPS = (ModelSettings, DataSettings, BatchSettings, OptimizerSettings, HardwareSettings, RunSettings)


@dataclass(kw_only=True)
class Config(RunSettings, HardwareSettings, OptimizerSettings, BatchSettings, DataSettings, ModelSettings):
    """All settings under their flat names. Start-up replaces each automatic one with its value."""

    explicit: frozenset[str] = frozenset()  # the names that the user set

    def __post_init__(self) -> None:
        self.lora = self.lora or self.lora_config is not None or self.init_adapter is not None or self.load_in_4bit
        self._check_ranges()
        for first, second in [
            *[("resume", "overwrite"), ("ds_config", "fsdp"), ("test_path", "test_size"), ("unfreeze", "lora")],
            *[("load_in_4bit", "fsdp"), ("load_in_4bit", "ds_config"), ("compile", "no_fast_path")],
        ]:
            if getattr(self, first) and getattr(self, second):
                raise UsageError(f"{flag(first)} and {flag(second)} exclude each other. Drop one of them.")
        for name, known in [("without", TECHNIQUES), ("report_to", TRACKERS)]:
            for value in set(getattr(self, name) or []) - set(known):
                raise UsageError(f"{flag(name)} does not know {value}.{suggest(value, known)} Use: {', '.join(known)}.")
        for name in ("stop_perplexity", "patience", "export_best", "num_samples"):
            if getattr(self, name) and not (self.test_path or self.test_size):
                raise UsageError(f"{flag(name)} needs rows to evaluate. Add --test-path or --test-size.")
        weights = self.train_weights or [1] * len(self.train_path)
        if len(weights) != len(self.train_path) or not all(0 < weight < math.inf for weight in weights):
            raise UsageError(
                f"--train-weights needs one number above 0 for each of the {len(self.train_path)} training sets."
            )

    def settle_global_batch_size(self, world_size: int) -> None:
        self.global_batch_size = self.global_batch_size or self.batch_size_per_device * self.grad_accum * world_size

    def _check_ranges(self) -> None:
        for name, declared in SETTINGS.items():
            value, minimum = getattr(self, name), declared.metadata["minimum"]
            if isinstance(value, float) and not math.isfinite(value):
                raise UsageError(f"{flag(name)} is {value}. Give a finite number.")
            if value is not None and minimum is not None and value < minimum:
                raise UsageError(f"{flag(name)} is {value}. It must be at least {minimum}.")
            if value == "" or value == [] or (isinstance(value, list) and "" in value):
                raise UsageError(f"{flag(name)} is empty. Give it a value.")
        if self.seed >= 2**32:
            raise UsageError(f"--seed is {self.seed}. It must be below 2**32.")
        if self.peak_lr <= 0:
            raise UsageError(f"--lr is {self.lr}. It must be above 0.")
        if self.min_lr > self.peak_lr:
            raise UsageError(f"--min-lr {self.min_lr} is above --lr {self.peak_lr}. Lower it.")
        if self.test_size is not None and not 0 < self.test_size < 1:
            raise UsageError(f"--test-size is {self.test_size}. Give a share between 0 and 1, such as 0.1.")
        if not self.max_seconds > 0:
            raise UsageError(f"--max-time is {self.max_time}. It must be above 0.")

    @property
    def peak_lr(self) -> float:
        return self.lr if self.lr is not None else 2e-4 if self.lora else 5e-6

    @property
    def techniques(self) -> frozenset[str]:
        wanted = {*TECHNIQUES, *["compile"] * self.compile} - set(self.without or [])
        return frozenset() if self.no_fast_path else frozenset(wanted)

    @property
    def max_seconds(self) -> float:
        if self.max_time is None:
            return math.inf
        text, units = str(self.max_time), {"s": 1, "m": 60, "h": 3600, "d": 86400}
        try:
            if text[-1] in units:
                return float(text[:-1]) * units[text[-1]]
            if ":" in text:
                hours, minutes, seconds = map(float, text.split(":"))
                return 3600 * hours + 60 * minutes + seconds
            return float(text)
        except ValueError:
            raise UsageError(f"--max-time is {text!r}. Write seconds, 90m, 12h, 2d or HH:MM:SS.") from None

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS}

    def run_shaping_settings(self) -> dict[str, Any]:
        settings = self.settings() | {"lr": self.peak_lr}
        return {name: value for name, value in settings.items() if SETTINGS[name].metadata["shapes_run"]}

    def repeatable_settings(self) -> dict[str, Any]:
        """The settings in a form that repeats this run from any directory."""
        once = {"resume": False, "overwrite": False, "allow_changes": False}
        return with_absolute_paths(self.settings() | {"lr": self.peak_lr} | once)


SETTINGS = {declared.name: declared for group in GROUPS for declared in fields(group)}


def split_name(spec: str) -> tuple[str, str]:
    """A data set's name and location, from NAME=PATH or from the path alone."""
    named = re.fullmatch(r"([\w.-]+)=(.+)", spec)
    if named and not Path(spec).exists():
        return named[1], named[2]
    return re.sub(r"[^\w.-]+", "_", Path(spec).name.partition(".")[0]).strip("_") or "data", spec


def with_absolute_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Hub names and presets stay as they are."""

    def absolute(name: str, value: Any) -> Any:
        if not isinstance(value, str):
            return [absolute(name, item) for item in value] if isinstance(value, list) else value
        location = (
            value.rpartition(":")[0] if name == "task" else split_name(value)[1] if name.endswith("_path") else value
        )
        path = Path(location).expanduser()
        is_local = path.is_file() if name == "task" else name.endswith("_dir") or path.exists() or glob.glob(str(path))  # noqa: PTH207
        before, _, after = value.rpartition(location) if is_local else ("", "", "")
        return f"{before}{path.absolute()}{after}" if is_local else value

    endings = ("model_name", "task", "init_adapter", "chat_template", "_path", "_config", "_dir")
    return {name: absolute(name, value) if name.endswith(endings) else value for name, value in settings.items()}


def find_preset(folder: str, name: str) -> Path:
    """The file called `name` or, failing that, the packaged preset of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    presets = {preset.stem: preset for preset in sorted((Path(__file__).parent / folder).glob("*.json"))}
    if path.stem in presets and path.parent in (Path(), Path(folder)):
        return presets[path.stem]
    raise UsageError(f"{name} is neither a file nor a preset.{suggest(name, presets)} Presets: {', '.join(presets)}.")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}. Correct the file.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold one JSON object, {{...}}.")
    return content
