"""The settings that all tasks share, in small typed groups. Each is a flag, explained where it is declared.

--lr, --global-batch-size and --ctx-len default to None, although their types leave that out: start-up fills them in.
"""

import math
from dataclasses import MISSING, dataclass
from typing import Any, Literal

from trainloop.config.setting import setting
from trainloop.errors import UsageError
from trainloop.user_code import DEFAULT_TIMEOUT

OPTIMIZERS = ("adamw", "adamw_8bit", "muon")
# What --without can switch off. None of them changes the result. models/fast/path.py has their table.
TECHNIQUES = (
    "packing",
    "chunked_head",
    "shared_prefixes",
    "folded_lora",
    "expert_lora",
    "masked_lora",
    "fused_gate",
    "fused_rotary",
    "fused_norm",
    "onednn",
    "blocked_attention",
    "varlen",
    "recurrent_kernels",
    "grouped_attention",
    "fused_softmax",
    "liger",
    "cuda_graph",
    "compiled_decoding",
    "allocator",
    "tiled_mlp",
    "offloading",
)
# How rows are encoded. They key the token cache, and an export records them for `evaluate` and `generate`.
CHAT_SETTINGS = ("chat", "system_prompt", "chat_template_kwargs")
ENCODING_SETTINGS = (
    *("task", "task_options", "ctx_len", "long_rows", "train_on", "text_rows"),
    *("prompt_field", "completion_field", "prompt_template", *CHAT_SETTINGS, "chat_date", "where", "group_by"),
)
TRACKERS = ("tensorboard", "wandb", "mlflow")


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Model"""

    model_name: str = setting(MISSING, "A hub name or a folder.", names_model=True)
    revision: str | None = setting(None, "The branch, tag or commit of a model on the hub. Default: main.")
    task: str = setting(
        "lm",
        "The objective: lm, translation, grouped-preference, dpo, grpo, distill, reward, classification, "
        "kto, embedding, link-prediction, context-to-lora, or your own as module:Class or file.py:Class. "
        "A task may bring its own defaults.",
    )
    task_options: dict[str, Any] | None = setting(None, "A JSON object for your own task to read.", shapes_run=True)
    lora: bool = setting(
        False, "Train a LoRA adapter, set up by ./lora_configs/lora.json or else the packaged copy.", shapes_run=True
    )
    lora_config: str | dict[str, Any] | None = setting(
        None,
        "A JSON file of peft LoRA options, a packaged preset's name, or the options themselves. Implies --lora.",
        shapes_run=True,
        implies="lora",
    )
    lora_r: int | None = setting(None, "The adapter's rank, instead of the LoRA config's.", minimum=1, implies="lora")
    lora_alpha: int | float | None = setting(None, "Its alpha, instead of the config's.", minimum=0, implies="lora")
    lora_dropout: float | None = setting(None, "Its dropout, instead of the config's.", minimum=0, implies="lora")
    lora_target_modules: list[str] | None = setting(
        None, "The modules to adapt, or all-linear, instead of the config's.", implies="lora"
    )
    init_adapter: str | None = setting(
        None,
        "Start from this adapter or checkpoint, with its LoRA config and tokens. Implies --lora.",
        names_model=True,
        implies="lora",
        instead_of=("lora_config", "lora_r", "lora_alpha", "lora_dropout", "lora_target_modules"),
    )
    allow_other_base: bool = setting(False, "Go on if --init-adapter was trained on other weights than --model-name.")
    load_in_4bit: bool = setting(
        False,
        "QLoRA: hold the base model in 4 bits. Implies --lora. Default: as --init-adapter was trained.",
        shapes_run=True,
        implies="lora",
    )
    quantize_experts: bool = setting(True, "Whether --load-in-4bit also packs fused experts.", shapes_run=True)
    unfreeze: list[str] | None = setting(
        None,
        "Train only what these glob patterns name, such as '*.mlp.up_proj'.",
        shapes_run=True,
        instead_of=("lora",),
    )
    special_token_path: str | None = setting(None, 'A JSON file {"tokens": [...]} of tokens to add and train.')
    train_unlearned_tokens: bool = setting(True, "An early run did not.", is_flag=False, shapes_run=True)
    router_aux_loss_coef: float | None = setting(
        None,
        "Weight of a mixture of experts' balancing loss. Default: the model's own.",
        minimum=0,
        shapes_run=True,
        defines_score=True,
    )
    trust_remote_code: bool = setting(False, "Run code that comes with the model.")

    @property
    def lora_overrides(self) -> dict[str, Any]:
        """What single flags change in the LoRA config, by peft's names."""
        targets: Any = self.lora_target_modules
        options = {
            "r": self.lora_r,
            "lora_alpha": self.lora_alpha,
            "lora_dropout": self.lora_dropout,
            "target_modules": "all-linear" if targets == ["all-linear"] else targets,
        }
        return {name: value for name, value in options.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """Data"""

    train_path: list[str] = setting(None, "Training rows: files, folders, globs or hub data sets. Required.")
    train_weights: list[float] | None = setting(
        None, "Each training set's share of the rows drawn. Default: by size. Several streams need it.", shapes_run=True
    )
    train_ratios: list[float] | None = setting(
        None, "Keep a random share of each training set, such as 0.5. Test rows stay whole.", shapes_run=True
    )
    where: list[str] | None = setting(
        None, "Keep only the rows that meet these conditions, such as feedback=up 'stars>=4'.", shapes_run=True
    )
    test_path: list[str] | None = setting(None, "Evaluation rows. Several sets each get a loss; NAME=PATH names one.")
    test_size: float | None = setting(
        None,
        "Share of the training rows to split off for evaluation, between 0 and 1.",
        shapes_run=True,
        instead_of=("test_path",),
    )
    split_by: Literal["input", "row", "opening"] = setting(
        "input", "What --test-size keeps on one side. A stored run keeps its split.", is_flag=False, shapes_run=True
    )
    group_by: str | None = setting(
        None, "A column, such as doc_id. Rows with one value are all training rows, or all test rows.", shapes_run=True
    )
    keep_seen_test_rows: bool = setting(False, "Also score test rows that occur in training.", shapes_run=True)
    max_test_rows: int | None = setting(None, "Evaluate only N rows of each test set.", minimum=1)
    test_sample: Literal["random", "first"] = setting(
        "random", "Which rows --max-test-rows takes. A stored run keeps its own.", is_flag=False, shapes_run=True
    )
    validation_size: float | None = setting(
        None,
        "Evaluate on this share of the training rows, instead of the test rows.",
        minimum=1e-9,
        is_share=True,
        shapes_run=True,
    )
    streaming: bool = setting(
        False, "Read and tokenise the training rows as the run goes. Needs --max-steps.", shapes_run=True
    )
    shuffle_buffer: int = setting(10_000, "Rows that a stream shuffles at a time.", minimum=1, shapes_run=True)
    open_shards: int = setting(16, "Shards that a stream reads side by side.", minimum=1, shapes_run=True)
    row_wise_functions: bool = setting(
        False,
        "An IterableDataset's map and filter functions treat each row alone, so it may be read by its shards.",
        shapes_run=True,
    )
    ignore_labels: bool = setting(
        False, "Under --task lm, train on all rows whatever their label of 0 or 1.", shapes_run=True
    )
    drop_duplicates: bool = setting(False, "Remove training rows that repeat an earlier one.", shapes_run=True)
    prompt_field: str | None = setting(None, "The column that holds the prompt, such as question.")
    completion_field: str | None = setting(None, "The column that holds the scored text, such as answer.")
    prompt_template: str | None = setting(
        None, 'Build the prompt from columns, as in "{context}\\n\\nQ: {question}".', instead_of=("prompt_field",)
    )
    ctx_len: int = setting(
        None,
        "Longest example in tokens; 0 is the model's limit. Default: at most 2048. For translation it is 2000, "
        "for classification 512, for embedding 256 and for link-prediction 32, unless the model has its own.",
        minimum=0,
    )
    long_rows: Literal["auto", "cut", "split", "drop"] = setting(
        "auto",
        "What becomes of a row beyond --ctx-len. auto splits plain text, and cuts other rows.",
        encodes=True,
        defines_score=True,
    )
    chat: bool = setting(False, "Make a user's and an assistant's turn of each prompt and completion.")
    system_prompt: str | None = setting(
        None, "The system message for rows without one. Implies --chat.", implies="chat"
    )
    chat_template: str | None = setting(
        None, "A Jinja file, or default for ours, instead of the model's template. Implies --chat."
    )
    chat_template_kwargs: dict[str, Any] | None = setting(
        None, 'Variables for the chat template, such as {"enable_thinking": false}. Implies --chat.'
    )
    chat_date: str | None = setting(
        None, "The day that a chat template takes for today, as YYYY-MM-DD. Default: the day that the run began."
    )
    train_on: Literal["all_turns", "last_turn"] = setting("all_turns", "Which of the assistant's turns are scored.")
    text_rows: Literal["line", "paragraph", "file"] = setting("line", "What makes one row of a plain text file.")
    sheet: str | None = setting(None, "The sheet of an .xlsx file. Default: the only one that holds rows to train on.")
    encoding: str | None = setting(None, "The encoding of CSV, TSV and plain text files, such as cp1252.")
    skip_bad_rows: bool = setting(False, "List rows that cannot be used and leave them out, instead of stopping.")
    cache_dir: str | None = setting(None, "Where tokenised rows are kept. Default: inside the datasets cache.")


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """Batches"""

    batch_size_per_device: int = setting(16, "Rows per device; the most in one micro-batch.", short="-bs", minimum=1)
    grad_accum: int = setting(1, "Rows per update are -bs x this x processes.", minimum=1)
    global_batch_size: int = setting(
        None,
        "Rows per update; -bs is then only a cap on a micro-batch. Default: 16, or fewer if the rows are few.",
        minimum=1,
        shapes_run=True,
        instead_of=("batch_size_per_device", "grad_accum"),
    )
    eval_batch_size_per_device: int = setting(64, "A cap on an evaluation batch; never changes a metric.", minimum=1)
    token_budget: int | None = setting(
        None, "Tokens per micro-batch; never changes the result. Default: from the device's memory.", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Optimisation"""

    num_epochs: int = setting(1, "Passes over the training rows; more for a tiny set.", minimum=1)
    max_steps: int | None = setting(
        None, "Length of the run and of the schedule, in updates.", minimum=1, instead_of=("num_epochs",)
    )
    optimizer: str = setting("adamw", f"One of {', '.join(OPTIMIZERS)}.", shapes_run=True)
    lr: float = setting(
        None,
        "Peak learning rate, or auto to find it. The default is scaled to the model and to the run's length.",
        shapes_run=True,
    )
    find_lr: bool = setting(False, "Set by --lr auto.", is_flag=False, instead_of=("lr",))
    lr_scheduler: Literal["linear", "cosine", "constant", "wsd"] = setting(
        "linear", "How the rate falls after warm-up.", shapes_run=True
    )
    warmup_steps: int = setting(
        10,
        "The update at which the rate peaks. The default shrinks to a fifth of a short run.",
        minimum=0,
        shapes_run=True,
    )
    warmup_ratio: float | None = setting(
        None,
        "Warm up over this share of the run, instead of --warmup-steps.",
        minimum=0,
        is_share=True,
        shapes_run=True,
        instead_of=("warmup_steps",),
    )
    decay_ratio: float = setting(
        0.2, "The share of the run over which wsd decays.", minimum=0, is_share=True, shapes_run=True
    )
    min_lr: float = setting(0.0, "The rate that warm-up starts from and decay heads for.", minimum=0, shapes_run=True)
    weight_decay: float = setting(0.0, "AdamW's decay; biases and norms get none.", minimum=0, shapes_run=True)
    adam_betas: list[float] | None = setting(
        None, "AdamW's two decay rates. Default: 0.9 0.999; the first is lower in a short run at the default --lr."
    )
    adam_eps: float = setting(1e-8, "What AdamW adds to its denominator.", minimum=1e-30)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm; 0 is off.", minimum=0, shapes_run=True)
    max_skipped_updates: int = setting(10, "Fail after this many non-finite gradients in a row.", minimum=1)
    seed: int = setting(42, "Fixes the order of rows, new weights and dropout.", minimum=0, shapes_run=True)

    @property
    def betas(self) -> tuple[float, float]:
        first, second = self.adam_betas or (0.9, 0.999)
        return first, second

    def warmup_length(self, total_steps: int) -> int:
        if self.warmup_ratio is None:
            return self.warmup_steps
        return round(self.warmup_ratio * total_steps)


@dataclass(frozen=True, kw_only=True)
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
    fsdp: bool = setting(False, "Shard the model with FSDP2.", instead_of=("ds_config",))
    sequence_parallel: int = setting(
        1, "Split each micro-batch over this many ranks, for rows that are too long for one.", minimum=1
    )
    no_grad_ckpt: bool = setting(False, "Never use gradient checkpointing. By default, as many layers do as must.")
    memory_limit: float | None = setting(
        None, "GB that one rank should stay within. Default: its device's memory.", minimum=0.001
    )
    no_fast_path: bool = setting(False, "Use padded batches and the model's own forward.")
    without: list[str] | None = setting(None, f"Parts of the fast path to switch off: {', '.join(TECHNIQUES)}.")
    compile: bool | Literal["auto"] = setting(
        "auto", "Compile the model's blocks. auto does so on a GPU, in a run that is long enough to repay it."
    )
    deterministic: bool = setting(False, "On a GPU, use only kernels that repeat their last bits. It is slower.")
    tf32: bool = setting(False, "On a GPU, round fp32 products to TF32: faster, and no longer exact.", shapes_run=True)
    collective_timeout: float = setting(1800.0, "Seconds that a rank waits for one that makes no progress.", minimum=1)

    @property
    def techniques(self) -> frozenset[str]:
        """The parts of the fast path that the user allows."""
        if self.no_fast_path:
            return frozenset()
        return frozenset(TECHNIQUES) - set(self.without or [])

    def check_sequence_parallel(self, world_size: int) -> None:
        ranks = self.sequence_parallel
        if world_size % ranks:
            raise UsageError(
                f"--sequence-parallel {ranks} needs a multiple of {ranks} processes, and this run has {world_size}. "
                f"Start it with -nd {ranks}, or with so many under your launcher."
            )


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Evaluating, saving and stopping"""

    output_dir: str = setting(None, "Where everything is written. Required.")
    start_from: str | None = setting(None, "Begin at another run's checkpoint, with that run's settings by default.")
    run_name: str | None = setting(None, "The run's name in reports and trackers. Default: that of its folder.")
    eval_steps: int | None = setting(None, "Evaluate every N updates, besides each epoch's end.", minimum=1)
    eval_at_start: bool = setting(False, "Also evaluate before the first update.")
    measure_forgetting: bool = setting(True, "Score a language model on general text, before and after.")
    save_steps: int | None = setting(None, "Save every N updates, besides each epoch's end.", minimum=1)
    save_minutes: float = setting(30.0, "Save when this long has passed without a save; 0 is off.", minimum=0)
    best_metric: str | None = setting(
        None,
        "The metric that says which evaluation is best, as NAME, min:NAME or max:NAME. Default: the task's own.",
        shapes_run=True,
        needs_test_rows=True,
    )
    num_checkpoints_to_keep: int | None = setting(
        None, "Keep the N best by evaluation, plus the newest. Default: all.", minimum=1
    )
    patience: int | None = setting(
        None, "Stop after this many evaluations without a new best.", minimum=1, needs_test_rows=True
    )
    export_best: bool = setting(False, "Export the best evaluated step instead of the last.", needs_test_rows=True)
    num_samples: int = setting(
        0, "Answer this many prompts of each test set at every evaluation.", minimum=0, needs_test_rows=True
    )
    max_new_tokens: int = setting(
        64, "The longest answer that an evaluation generates. --metrics raises the default to fit.", minimum=1
    )
    report_to: list[str] | None = setting(None, f"Also log to any of: {', '.join(TRACKERS)}.")
    profile: bool = setting(False, "Trace a few updates into profile.json, and list the costliest operators.")
    max_time: str | float | None = setting(None, "Save and exit 75 after this long: seconds, 90m, 12h, 2d or HH:MM:SS.")
    code_timeout: float = setting(
        DEFAULT_TIMEOUT, "Save and stop if a reward, a metric or an environment takes so many seconds.", minimum=0.001
    )
    as_test: bool = setting(False, "A smoke run: one update, one evaluation batch, a checkpoint and an export.")
    resume: bool = setting(False, "Go on from the newest checkpoint in the output folder, if there is one.")
    allow_changes: bool = setting(False, "With --resume, go on although data or settings differ from the checkpoint's.")
    overwrite: bool = setting(False, "Replace what trainloop wrote in the output folder.", instead_of=("resume",))

    @property
    def max_seconds(self) -> float:
        if self.max_time is None:
            return math.inf
        text = str(self.max_time)
        seconds_per_unit = {"s": 1, "m": 60, "h": 3600, "d": 86400}
        try:
            if text[-1] in seconds_per_unit:
                return float(text[:-1]) * seconds_per_unit[text[-1]]
            if ":" in text:
                hours, minutes, seconds = map(float, text.split(":"))
                return 3600 * hours + 60 * minutes + seconds
            return float(text)
        except ValueError:
            raise UsageError(f"--max-time is {text!r}. Write seconds, 90m, 12h, 2d or HH:MM:SS.") from None


# By their names in Config.
SHARED_GROUPS = {
    "model": ModelSettings,
    "data": DataSettings,
    "batch": BatchSettings,
    "optim": OptimizerSettings,
    "hardware": HardwareSettings,
    "run": RunSettings,
}
