"""TRL's names that set nothing here: the values that ask for what trainloop does anyway, and advice for the rest."""

from typing import Any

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
    ("shuffle_dataset", ANY, ""),
    ("data_seed", UNSET, "--seed shuffles each epoch"),
    ("train_sampling_strategy", ("random", "group_by_length"), "--seed shuffles each epoch"),
    ("dataloader_drop_last", (False,), "every row trains"),
    ("ignore_data_skip", (False,), "a resume always goes on from its place in the data"),
    ("packing packing_strategy eval_packing padding_free pad_to_multiple_of pad_token", ANY, ""),
    ("group_by_length length_column_name remove_unused_columns dataset_num_proc", ANY, ""),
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
    ("use_bnb_nested_quant bnb_4bit_quant_storage", ANY, ""),
    ("gradient_checkpointing_kwargs activation_checkpointing_kwargs activation_offloading", ANY, ""),
    ("auto_find_batch_size torch_empty_cache_steps attn_implementation use_cache", ANY, ""),
    ("use_liger_kernel liger_kernel_config torch_compile_backend torch_compile_mode", ANY, ""),
    # The optimiser and the loss
    ("optim", ("adamw_torch", "adamw_torch_fused"), "use --optimizer"),
    ("optim_args optim_target_modules", UNSET, "give trainloop.train an optimizer= of your own"),
    ("lr_scheduler_kwargs", ({},), "use --min-lr; the schedules have no other options"),
    ("average_tokens_across_devices", (True,), "the loss is always a mean over the whole update's tokens"),
    ("label_smoothing_factor label_smoothing neftune_noise_alpha", (0,), "for this, write a task"),
    ("loss_weights ld_alpha use_weighting center_rewards_coefficient", (False,), "for this, write a task"),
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
    ("use_vllm", (False,), "the model itself samples. Drop it"),
    ("cache_implementation ds3_gather_for_generation epsilon_high", ANY, ""),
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
    ("do_eval eval_strategy evaluation_strategy eval_delay save_strategy", ANY, ""),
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


def asks_for_nothing_new(name: str, value: Any) -> bool:
    if name not in RULES:
        return False
    accepted, _ = RULES[name]
    return accepted is ANY or value is None or value in accepted


def explain(name: str, value: Any) -> str | None:
    return f"TRL's {name} is {str(value)[:80]!r}, which is not followed: {RULES[name][1]}." if name in RULES else None
