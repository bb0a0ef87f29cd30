"""Turns TRL's names for settings into ours. trl_advice.py has those that set nothing."""

from collections.abc import Mapping
from typing import Any

from trainloop.config.settings_file import announce
from trainloop.config.trl_advice import RULES, asks_for_nothing_new
from trainloop.errors import UsageError

ALIASES = {
    "model_name_or_path": "model_name",
    "model_revision": "revision",
    "dataset_name": "train_path",
    "chat_template_path": "chat_template",
    "max_length": "ctx_len",
    "max_seq_length": "ctx_len",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_scheduler",
    "num_train_epochs": "num_epochs",
    "adam_epsilon": "adam_eps",
    "use_peft": "lora",
    "per_device_eval_batch_size": "eval_batch_size_per_device",
    "eval_on_start": "eval_at_start",
    "load_best_model_at_end": "export_best",
    "metric_for_best_model": "best_metric",
    "save_total_limit": "num_checkpoints_to_keep",
    "full_determinism": "deterministic",
    "deepspeed": "ds_config",
    "ddp_timeout": "collective_timeout",
    "dataset_streaming": "streaming",
    "reward_funcs": "reward",
    "environment_factory": "environment",
    "teacher_model_name_or_path": "teacher",
}
BATCH_NAMES = {"per_device_train_batch_size": "batch_size_per_device", "gradient_accumulation_steps": "grad_accum"}
# What true and false set.
SWITCHES: dict[str, dict[bool | None, dict[str, Any]]] = {
    "bf16": {True: {"mx": "bf16"}},
    "fp16": {True: {"mx": "fp16"}},
    "torch_compile": {True: {"compile": True}},
    "gradient_checkpointing": {False: {"no_grad_ckpt": True}},
    "activation_checkpointing": {False: {"no_grad_ckpt": True}},
}
TRL_NAMES = frozenset(
    [*ALIASES, *BATCH_NAMES, *SWITCHES, *RULES, "adam_beta1", "adam_beta2", "max_tool_calling_iterations"]
)
DEFAULT_LOSSES = {"lm": ("nll", "chunked_nll"), "dpo": ("sigmoid",), "grpo": ("dapo",), "kto": ("kto",)}


def with_our_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """All that needs no knowledge of the task. A value that cannot be followed stays, under TRL's name."""
    ours = {name: value for name, value in settings.items() if not asks_for_nothing_new(name, value)}
    if settings.get("packing") is True:
        announce("rows are always packed, but a batch counts rows and not TRL's packs. Raise it to get as many tokens")
    _follow_strategies(settings, ours)
    for alias in SWITCHES.keys() & ours.keys():
        value = ours.pop(alias)
        if value is not None and not isinstance(value, bool):
            raise UsageError(f"{alias} is {value!r}. Give true or false.")
        for name, our_value in SWITCHES[alias].get(value, {}).items():
            _set(ours, name, our_value, alias)
    if settings.get("bf16") is False and ours.get("mx") is None:
        ours["mx"] = "no"
    for alias in ALIASES.keys() & ours.keys():
        _set(ours, ALIASES[alias], _our_value(alias, ours.pop(alias)), alias)
    if ours.get("optim") in ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"):
        del ours["optim"]
        _set(ours, "optimizer", "adamw_8bit", "optim")
    if ours.keys() & {"adam_beta1", "adam_beta2"}:
        _set(ours, "adam_betas", [ours.pop("adam_beta1", 0.9), ours.pop("adam_beta2", 0.999)], "adam_beta1")
    if ours.get("resume_from_checkpoint") in (True, False):
        _set(ours, "resume", ours.pop("resume_from_checkpoint") or None, "resume_from_checkpoint")
    if ours.get("best_metric") and isinstance(ours.get("greater_is_better"), bool):
        direction = "max:" if ours.pop("greater_is_better") else "min:"
        ours["best_metric"] = direction + str(ours["best_metric"]).removeprefix(direction)
    if ours.get("greater_is_better") is False:  # without a metric, TRL ranks by the loss
        del ours["greater_is_better"]
    if settings.get("use_peft") is False:  # TRL then ignores these, where here they would imply LoRA
        ours = {name: value for name, value in ours.items() if not name.startswith("lora_")}
    return _with_our_values(ours)


def for_task(settings: Mapping[str, Any], task: str) -> dict[str, Any]:
    """The rest, after `with_our_names`."""
    ours = dict(settings)
    for alias in BATCH_NAMES.keys() & ours.keys():
        _set(ours, BATCH_NAMES[alias], ours.pop(alias), alias)
    if isinstance(ours.get("loss_type"), list) and len(ours["loss_type"]) == 1:
        (ours["loss_type"],) = ours["loss_type"]
    if ours.get("loss_type") in DEFAULT_LOSSES.get(task, ()):
        ours["loss_type"] = None
    if isinstance(rounds := ours.pop("max_tool_calling_iterations", None), int):
        _set(ours, "max_turns", rounds + 1, "max_tool_calling_iterations")
    if task != "distill" and "beta" in ours:
        _set(ours, "kl_beta", ours.pop("beta"), "beta")
    if task == "distill" and ours.get("beta") in (0, 1):
        _set(ours, "reverse_kl", bool(ours.pop("beta")), "beta")
    if task == "grpo":  # TRL's clip the probability ratio, which is 1 here; ours are those of --private
        ours = {name: value for name, value in ours.items() if name not in ("epsilon", "delta")}
    return ours


def with_batch_in_prompts(given: Mapping[str, Any], answers_per_prompt: int) -> dict[str, Any]:
    """TRL's GRPO counts a batch in answers, where we count prompts."""
    answers = given.get("batch_size_per_device", 8) * given.get("grad_accum", 1)
    prompts, rest = divmod(answers, max(answers_per_prompt, 1))
    if rest:
        raise UsageError(
            f"TRL's batch is {answers} answers for each device, which is no whole number of groups of "
            f"{answers_per_prompt}. Give the prompts of an update as --global-batch-size instead."
        )
    return {**given, "batch_size_per_device": prompts, "grad_accum": 1}


def _follow_strategies(theirs: Mapping[str, Any], ours: dict[str, Any]) -> None:
    """TRL reads an interval only under the strategy "steps", where evaluation falls back on that of logging."""
    evaluation = theirs.get("eval_strategy", theirs.get("evaluation_strategy"))
    for name, strategy in {"eval_steps": evaluation, "save_steps": theirs.get("save_strategy")}.items():
        if strategy in ("no", "epoch", False):  # YAML reads a bare `no` as false
            ours.pop(name, None)
    if evaluation == "steps" and not ours.get("eval_steps") and theirs.get("logging_steps"):
        ours["eval_steps"] = theirs["logging_steps"]


def _set(settings: dict[str, Any], name: str, value: Any, alias: str) -> None:
    if value is None:
        return
    if settings.get(name) not in (None, value):
        raise UsageError(f"{alias} is TRL's name for {name}, and the two differ. Drop one of them.")
    settings[name] = value


def _our_value(alias: str, value: Any) -> Any:
    if ALIASES[alias] == "ctx_len" and value is None:  # nothing is cut
        return 0
    if alias == "num_train_epochs" and isinstance(value, float):
        if not value.is_integer():
            raise UsageError(f"num_train_epochs is {value}. Give whole epochs, or set the length with --max-steps.")
        return int(value)
    if alias == "lr_scheduler_type" and value == "constant_with_warmup":
        return "constant"
    if alias == "metric_for_best_model" and value == "loss":
        return "eval_loss"
    return value


def _with_our_values(settings: dict[str, Any]) -> dict[str, Any]:
    """For the names that both have."""
    if settings.get("max_steps") == -1:
        settings["max_steps"] = None
    if settings.get("report_to") in ("none", ["none"], []):
        settings["report_to"] = None
    if settings.get("scale_rewards") in ("group", "none"):
        settings["scale_rewards"] = settings["scale_rewards"] == "group"
    warmup = settings.get("warmup_steps")
    if isinstance(warmup, float) and 0 < warmup < 1:
        _set(settings, "warmup_ratio", settings.pop("warmup_steps"), "a warmup_steps below 1")
    elif isinstance(warmup, float) and warmup.is_integer():
        settings["warmup_steps"] = int(warmup)
    return settings
