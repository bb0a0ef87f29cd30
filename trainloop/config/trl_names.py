"""TRL's names for settings. The common ones are accepted, and each of the others is explained."""

from collections.abc import Mapping
from typing import Any

from trainloop.errors import UsageError

ALIASES = {
    "model_name_or_path": "model_name",
    "dataset_name": "train_path",
    "learning_rate": "lr",
    "num_train_epochs": "num_epochs",
    "per_device_train_batch_size": "batch_size_per_device",
    "gradient_accumulation_steps": "grad_accum",
    "max_length": "ctx_len",
    "lr_scheduler_type": "lr_scheduler",
    "bf16": "mx",
    "use_peft": "lora",
}

# Several names, and what holds for all of them.
_ADVICE = {
    "model_revision": "use --revision",
    "dataset_config dataset_train_split": "write --train-path owner/name:subset@split",
    "dataset_test_split": "write --test-path owner/name@split",
    "dataset_text_field": "use --completion-field",
    "dataset_streaming": "not needed; rows are tokenised once and stay on disk",
    "dataset_num_proc dataset_kwargs": "not needed; rows are tokenised on all cores",
    "max_seq_length": "use --ctx-len",
    "truncation_mode": "use --long-rows",
    "chat_template_path": "use --chat-template",
    "eos_token pad_token": "not needed; the end token comes from the tokenizer and the chat template",
    "completion_only_loss assistant_only_loss": "not needed; only answers are scored. See also --train-on",
    "packing packing_strategy eval_packing padding_free pad_to_multiple_of length_column_name": (
        "not needed; rows are always packed, and never see each other"
    ),
    "shuffle_dataset data_seed train_sampling_strategy group_by_length": "not needed; --seed shuffles each epoch",
    "remove_unused_columns label_names": "not needed; columns that nothing reads are reported",
    "dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
    "dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order": (
        "not needed; there is no data loader, and every row trains"
    ),
    "beta": "use --kl-beta",
    "reward_funcs": "use --reward",
    "teacher_model_name_or_path": "use --teacher",
    "adam_beta1 adam_beta2": "use --adam-betas",
    "adam_epsilon": "use --adam-eps",
    "optim optim_args optim_target_modules": "the optimiser is always fused AdamW",
    "lr_scheduler_kwargs": "use --min-lr; the schedules have no other options",
    "average_tokens_across_devices": "not needed; the loss is always a mean over the whole update's tokens",
    "loss_type label_smoothing_factor neftune_noise_alpha": "the loss is cross-entropy; for another, write a task",
    "fp16 bf16_full_eval fp16_full_eval dtype torch_dtype": "use --mx",
    "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs "
    "activation_offloading": "not needed; it is on when memory needs it. See --memory-limit and --no-grad-ckpt",
    "auto_find_batch_size torch_empty_cache_steps": "not needed; micro-batches are cut to fit into memory",
    "attn_implementation use_liger_kernel liger_kernel_config use_cache": "not needed; the fast path chooses its "
    "kernels. See --without",
    "torch_compile torch_compile_backend torch_compile_mode": "use --compile",
    "model_init_kwargs": "load the model yourself, and give it to trainloop.train(model=...)",
    "lora_target_parameters lora_modules_to_save use_rslora use_dora": "put peft's option into --lora-config",
    "lora_task_type": "not needed; it follows from --task",
    "load_in_8bit bnb_4bit_quant_type use_bnb_nested_quant bnb_4bit_quant_storage": "use --load-in-4bit, which is NF4",
    "logging_strategy logging_steps logging_first_step logging_dir log_on_each_node logging_nan_inf_filter log_level "
    "log_level_replica disable_tqdm include_num_input_tokens_seen skip_memory_metrics debug": (
        "not needed; every update is written to metrics.jsonl"
    ),
    "project trackio_space_id trackio_bucket_id trackio_static_space_id": "use --report-to and --run-name",
    "do_train do_eval eval_strategy evaluation_strategy eval_delay": (
        "not needed; test rows are evaluated after each epoch, and every --eval-steps"
    ),
    "do_predict": "run `trainloop generate --file` afterwards",
    "eval_on_start": "use --eval-at-start",
    "per_device_eval_batch_size": "use --eval-batch-size-per-device",
    "prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps include_for_metrics "
    "batch_eval_metrics": "not needed; --metrics scores generated answers",
    "load_best_model_at_end": "use --export-best",
    "metric_for_best_model greater_is_better": "use --best-metric",
    "save_strategy": "not needed; a run saves after each epoch, and every --save-steps",
    "save_total_limit": "use --num-checkpoints-to-keep",
    "save_only_model save_on_each_node enable_jit_checkpoint": "not needed; a run saves all that a resume needs",
    "resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint": "use --resume",
    "overwrite_output_dir": "use --overwrite",
    "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision": (
        "run `trainloop export RUN --to hub --repo NAME` afterwards"
    ),
    "full_determinism": "use --deterministic",
    "use_cpu": "set CUDA_VISIBLE_DEVICES to nothing",
    "deepspeed": "use --ds-config",
    "fsdp_config accelerator_config parallelism_config": "use --fsdp, --ds-config or --sequence-parallel",
    "ddp_timeout": "use --collective-timeout",
    "local_rank ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend "
    "ignore_bias_buffers": "not needed; the processes are set up from the launcher's variables",
}
ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names.split()}


def explain(name: str) -> str | None:
    advice = ADVICE.get(name.lstrip("-").replace("-", "_"))
    return advice and f"{name} is TRL's: {advice}."


def with_our_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    translated = {name: value for name, value in settings.items() if name not in ALIASES}
    for alias, name in ALIASES.items():
        if settings.get(alias) is None or (alias == "bf16" and settings[alias] is False and name in translated):
            continue
        value = _our_value(alias, settings[alias])
        if translated.get(name) not in (None, value):
            raise UsageError(f"{alias} is TRL's name for {name}, and the two differ. Drop one of them.")
        translated[name] = value
    if settings.get("use_peft") is False:  # TRL then ignores these, where here they would imply LoRA
        translated = {name: value for name, value in translated.items() if not name.startswith("lora_")}
    # TRL's ways of saying that there is none.
    if translated.get("max_steps") == -1:
        translated["max_steps"] = None
    if translated.get("report_to") in ("none", ["none"]):
        translated["report_to"] = None
    return translated


def _our_value(alias: str, value: Any) -> Any:
    if alias == "bf16":
        if not isinstance(value, bool):
            raise UsageError(f"bf16 is {value!r}. Give true or false.")
        return "bf16" if value else "no"
    if alias == "num_train_epochs" and isinstance(value, float):
        if not value.is_integer():
            raise UsageError(f"num_train_epochs is {value}. Give whole epochs, or set the length with --max-steps.")
        return int(value)
    if alias == "lr_scheduler_type" and value == "constant_with_warmup":
        return "constant"
    return value
