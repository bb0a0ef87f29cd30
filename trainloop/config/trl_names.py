"""TRL's names. Each sets one of ours, or asks for what happens anyway, or is refused with advice."""

from collections.abc import Mapping
from typing import Any

from trainloop.config.files import announce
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
# The value at which each acts, and the setting and value that it then stands for.
SWITCHES = {
    "bf16": (True, "mx", "bf16"),
    "fp16": (True, "mx", "fp16"),
    "torch_compile": (True, "compile", True),
    "gradient_checkpointing": (False, "no_grad_ckpt", True),
    "activation_checkpointing": (False, "no_grad_ckpt", True),
}

ANY = None  # no value changes what the model learns
UNSET = ()

# Several names, their accepted values besides null, and what to do about any other value.
_RULES: list[tuple[str, tuple[Any, ...] | None, str]] = [
    # Data
    ("dataset_config", UNSET, "write --train-path owner/name:subset"),
    ("dataset_train_split", ("train",), "write --train-path owner/name@split"),
    ("dataset_test_split", UNSET, "write --test-path owner/name@split"),
    ("dataset_text_field", ("text",), "use --completion-field"),
    ("dataset_kwargs", ({},), "rows are always tokenised here"),
    ("truncation_mode", ("keep_start",), "use --long-rows"),
    ("eos_token", UNSET, "the end token comes from the tokenizer and the chat template"),
    ("completion_only_loss assistant_only_loss", (True,), "only answers are scored. Drop it, or give rows of `text`"),
    ("shuffle_dataset", (True,), "rows are always shuffled, in an order that --seed fixes. Drop it"),
    ("data_seed", UNSET, "--seed shuffles each epoch"),
    ("train_sampling_strategy", ("random",), "--seed shuffles each epoch"),
    ("group_by_length", (False,), "an update's rows are random, and packing leaves no padding to save. Drop it"),
    ("dataloader_drop_last", (False,), "every row trains"),
    ("ignore_data_skip", (False,), "a resume always goes on from its place in the data"),
    ("packing_strategy", ("bfd",), "packed rows stay whole and apart. To split long ones, use --long-rows split"),
    ("pad_token", UNSET, "it decides which token gives the reward. Set it in the model's tokenizer"),
    ("packing eval_packing padding_free pad_to_multiple_of", ANY, ""),
    ("length_column_name remove_unused_columns dataset_num_proc", ANY, ""),
    ("dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor", ANY, ""),
    ("dataloader_multiprocessing_context dataloader_in_order", ANY, ""),
    # The model, its adapter and its memory
    ("dtype torch_dtype", ("auto", "float32", "bfloat16"), "use --mx"),
    ("fp16_full_eval bf16_full_eval cast_lm_head_to_fp32", (False,), "--mx sets the precision of every forward"),
    ("model_init_kwargs", ({},), "load the model yourself, and give it to trainloop.train(model=...)"),
    ("lora_target_parameters lora_modules_to_save use_rslora use_dora", (False,), "put it into --lora-config"),
    ("lora_task_type", ("CAUSAL_LM", "SEQ_CLS"), "it follows from --task"),
    ("load_in_8bit", (False,), "use --load-in-4bit"),
    ("bnb_4bit_quant_type", ("nf4",), "--load-in-4bit is always NF4"),
    ("use_bnb_nested_quant", (True,), "--load-in-4bit always quantises the scales too. Drop it"),
    ("bnb_4bit_quant_storage", ANY, ""),
    ("gradient_checkpointing_kwargs activation_checkpointing_kwargs activation_offloading", ANY, ""),
    ("auto_find_batch_size torch_empty_cache_steps attn_implementation use_cache", ANY, ""),
    ("use_liger_kernel liger_kernel_config torch_compile_backend torch_compile_mode", ANY, ""),
    # The optimiser and the loss
    ("optim", ("adamw_torch", "adamw_torch_fused"), "use --optimizer"),
    ("optim_args optim_target_modules", UNSET, "give trainloop.train an optimizer= of your own"),
    ("lr_scheduler_kwargs", ({},), "use --min-lr; the schedules have no other options"),
    ("average_tokens_across_devices", (True,), "the loss is always a mean over the whole update's tokens"),
    ("label_smoothing_factor label_smoothing neftune_noise_alpha", (0,), "for this, write a task"),
    ("use_weighting center_rewards_coefficient", (False,), "for this, write a task"),
    ("loss_weights ld_alpha", UNSET, "for this, write a task"),
    ("f_divergence_type", ("reverse_kl",), "for this, write a task"),
    ("beta", UNSET, "use --kl-beta or, for --task distill, --reverse-kl"),
    # The reference and the teacher
    ("sync_ref_model", (False,), "the reference model stays as it is"),
    ("precompute_ref_log_probs precompute_ref_batch_size", ANY, ""),
    ("teacher_model_revision teacher_model_init_kwargs", ({},), "download the teacher, and give its folder"),
    # Sampling and GRPO
    ("repetition_penalty", (1,), "sampling has only --temperature and --top-p"),
    ("top_k min_p generation_kwargs", (0, {}), "sampling has only --temperature and --top-p"),
    ("num_iterations", (1,), "each update samples anew, and takes one step"),
    ("generation_batch_size steps_per_generation", UNSET, "each update samples for its --global-batch-size prompts"),
    ("num_generations_eval", (1,), "an evaluation takes the likeliest answer"),
    ("importance_sampling_level", ("token",), "the loss is that of each token"),
    ("top_entropy_quantile", (1,), "every sampled token trains"),
    ("off_policy_mask_threshold", UNSET, "every sampled token trains"),
    ("multi_objective_aggregation", ("sum_then_normalize",), "rewards are added up, by --reward-weights"),
    ("entropy_coef use_adaptive_entropy", (0,), "the loss has no entropy bonus"),
    ("use_bias_correction_kl", (False,), "the KL term has no such correction"),
    ("max_tool_calling_iterations", UNSET, "give a whole number, or --max-turns"),
    ("use_vllm", (False,), "the model itself samples. Drop it"),
    ("cache_implementation", ("dynamic", "static", "offloaded", "offloaded_static"), "the cache is exact. Drop it"),
    ("ds3_gather_for_generation epsilon_high", ANY, ""),
    ("use_transformers_paged use_transformers_continuous_batching transformers_continuous_batching_config", ANY, ""),
    # Options of something that is refused above
    ("f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps", ANY, ""),
    ("sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_k_neg vespo_lambda_pos vespo_lambda_neg", ANY, ""),
    ("entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target", ANY, ""),
    ("vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_structured_outputs_regex vllm_group_port", ANY, ""),
    ("vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_max_model_length", ANY, ""),
    ("vllm_gpu_memory_utilization vllm_tensor_parallel_size vllm_importance_sampling_correction", ANY, ""),
    ("vllm_importance_sampling_mode vllm_importance_sampling_cap", ANY, ""),
    ("vllm_importance_sampling_clip_min vllm_importance_sampling_clip_max", ANY, ""),
    ("hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision", ANY, ""),
    # Logging, evaluating and saving
    ("logging_strategy logging_steps logging_first_step logging_dir logging_nan_inf_filter debug", ANY, ""),
    ("log_level log_level_replica log_on_each_node disable_tqdm", ANY, ""),
    ("include_num_input_tokens_seen skip_memory_metrics", ANY, ""),
    ("log_completions log_multimodal num_completions_to_print log_unique_prompts", ANY, ""),
    ("project", ("huggingface",), "use --report-to and --run-name"),
    ("trackio_space_id trackio_bucket_id trackio_static_space_id log_completions_hub_repo", UNSET, "use --report-to"),
    ("do_train", (True,), "run `trainloop evaluate` instead"),
    ("overwrite_output_dir", (False,), "drop it, and add --resume, or --overwrite to delete the earlier run"),
    ("eval_delay", (0,), "every evaluation counts towards the best step. Drop it, or raise --eval-steps"),
    ("do_eval eval_strategy evaluation_strategy save_strategy", ANY, ""),
    ("prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps", ANY, ""),
    ("include_for_metrics batch_eval_metrics", ANY, ""),
    ("do_predict", (False,), "run `trainloop generate --file` afterwards"),
    ("greater_is_better", UNSET, "write --best-metric max:NAME or min:NAME"),
    ("save_only_model save_on_each_node enable_jit_checkpoint restore_callback_states_from_checkpoint", ANY, ""),
    ("resume_from_checkpoint", UNSET, "use --resume, which takes the newest checkpoint in --output-dir"),
    ("push_to_hub", (False,), "run `trainloop export RUN --to hub --repo NAME` afterwards"),
    # Processes
    ("use_cpu", (False,), "set CUDA_VISIBLE_DEVICES to nothing"),
    ("fsdp_config accelerator_config parallelism_config", ({},), "use --fsdp, --ds-config or --sequence-parallel"),
    ("local_rank ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph", ANY, ""),
    ("ddp_backend ignore_bias_buffers", ANY, ""),
]
RULES = {name: (accepted, advice) for names, accepted, advice in _RULES for name in names.split()}
TRL_NAMES = frozenset([*ALIASES, *BATCH_NAMES, *SWITCHES, *RULES, "adam_beta1", "adam_beta2"])
DEFAULT_LOSSES = {"lm": ("nll", "chunked_nll"), "dpo": ("sigmoid",), "grpo": ("dapo",), "kto": ("kto",)}


def with_our_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """All that needs no knowledge of the task. A value that cannot be followed stays, under TRL's name."""
    ours = {name: value for name, value in settings.items() if not _asks_for_nothing_new(name, value)}
    if settings.get("packing") is True:
        announce("rows are always packed, but a batch counts rows and not TRL's packs. Raise it to get as many tokens")
    _follow_strategies(settings, ours)
    for alias in SWITCHES.keys() & ours.keys():
        value = ours.pop(alias)
        if value is not None and not isinstance(value, bool):
            raise UsageError(f"{alias} is {value!r}. Give true or false.")
        acts_at, name, our_value = SWITCHES[alias]
        if value is acts_at:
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
    if not ours.get("load_in_4bit"):
        ours.pop("use_bnb_nested_quant", None)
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
    if isinstance(ours.get("max_tool_calling_iterations"), int):
        _set(ours, "max_turns", ours.pop("max_tool_calling_iterations") + 1, "max_tool_calling_iterations")
    if task != "reward":  # elsewhere the padding is masked
        ours.pop("pad_token", None)
    if task != "distill" and "beta" in ours:
        _set(ours, "kl_beta", ours.pop("beta"), "beta")
    if task == "distill" and ours.get("beta") in (0, 1):
        _set(ours, "reverse_kl", bool(ours.pop("beta")), "beta")
    if task == "grpo":  # TRL's clip the probability ratio, which is 1 here; ours are those of --private
        ours.pop("epsilon", None)
        if isinstance(ours.get("delta"), int | float) and ours["delta"] >= 1:
            del ours["delta"]
    return ours


def counts_answers(*strongest_first: Mapping[str, Any]) -> bool:
    """Whether the batch's size was last given under TRL's name."""
    for settings in strongest_first:
        if settings.get("batch_size_per_device"):
            return False
        if settings.get("per_device_train_batch_size"):
            return True
    return any(settings.get("gradient_accumulation_steps") for settings in strongest_first)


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


def _asks_for_nothing_new(name: str, value: Any) -> bool:
    if name not in RULES:
        return False
    accepted, _ = RULES[name]
    return accepted is ANY or value is None or value in accepted


def explain(name: str, value: Any) -> str | None:
    return f"TRL's {name} is {str(value)[:80]!r}, which is not followed: {RULES[name][1]}." if name in RULES else None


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
    if alias == "num_train_epochs" and isinstance(value, float) and not value.is_integer():
        raise UsageError(f"num_train_epochs is {value}. Give whole epochs, or set the length with --max-steps.")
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
    return settings
