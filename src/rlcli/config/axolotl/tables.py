"""What becomes of each key. A key under `datasets.` stands for that key of every entry, in `test_datasets` too."""

from typing import Any


def _keys(section: str, names: str) -> list[str]:
    return [f"{section}.{name}".lstrip(".") for name in names.split()]


# Where several name the same key of ours, the earlier wins, and ours wins over all.
RENAMED = {
    "model_revision": "revision_of_model",
    "sequence_parallel_degree": "context_parallel_size",
    "context_parallel.size": "context_parallel_size",
    "bfloat16": "bf16",
    "rl_beta": "trl.beta",
    "dpo_beta": "trl.beta",
    "orpo_alpha": "trl.beta",
    "trl.reward_num_workers": "rewards.workers",
    "trl.shuffle_dataset": "shuffle_merged_datasets",
    "trl.vllm_dtype": "vllm.dtype",
    "trl.vllm_enable_prefix_caching": "vllm.enable_prefix_caching",
    "trl.vllm_gpu_memory_utilization": "vllm.gpu_memory_utilization",
    "trl.vllm_importance_sampling_cap": "trl.vllm_importance_sampling_clip_max",
    "trl.vllm_max_model_len": "vllm.max_model_len",
    "trl.vllm_max_model_length": "vllm.max_model_len",
    "trl.vllm_tensor_parallel_size": "vllm.tensor_parallel_size",
    "trl.generation_kwargs.max_new_tokens": "trl.max_completion_length",
    "trl.generation_kwargs.max_tokens": "trl.max_completion_length",
    "trl.generation_kwargs.min_p": "trl.min_p",
    "trl.generation_kwargs.repetition_penalty": "trl.repetition_penalty",
    "trl.generation_kwargs.stop": "rollout.stop",
    "trl.generation_kwargs.stop_strings": "rollout.stop",
    "trl.generation_kwargs.temperature": "trl.temperature",
    "trl.generation_kwargs.top_k": "trl.top_k",
    "trl.generation_kwargs.top_p": "trl.top_p",
}

# Each has a function of its own in translation.py.
CONVERTED = [
    *_keys("", "attn_implementation base_model_config cosine_min_lr_ratio deepspeed eval_strategy evaluation_strategy"),
    *_keys("", "fsdp load_in_4bit plugins use_ray"),
    *_keys("trl", "async_prefetch prefetch_depth score_centering"),
    "fsdp_config.sharding_strategy",
]

# These all compute AdamW, and differ in how they store its state.
ADAMW_VARIANTS = _keys(
    "",
    """adamw_8bit adamw_apex_fused adamw_bnb_8bit adamw_hf adamw_torch_4bit adamw_torch_8bit ao_adamw_4bit
    ao_adamw_8bit ao_adamw_fp8 optimi_adamw paged_adamw_32bit paged_adamw_8bit""",
)
KERNEL_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin")

WITHOUT_EFFECT = [
    # Kernels, precision and memory, which rlcli chooses itself.
    *_keys(
        "",
        """activation_offloading batch_flattening cut_cross_entropy eager_attention flex_attention float16 fp16 fp8
        gc_collect_steps gc_steps gradient_checkpointing_kwargs layer_offloading liger_cross_entropy
        liger_fused_linear_cross_entropy liger_glu_activation liger_layer_norm liger_rms_norm liger_rope liger_swiglu
        lora_fan_in_fan_out lora_mlp_kernel lora_o_kernel lora_qkv_kernel s2_attention sage_attention sdp_attention
        torch_compile_backend torch_compile_mode torch_empty_cache_steps xformers_attention""",
    ),
    # Loading and placement.
    *_keys(
        "",
        """accelerator_config context_parallel ddp ddp_find_unused_parameters device_map fsdp_version gpu_memory_limit
        heads_k_stride hf_use_auth_token local_rank low_cpu_mem_usage max_memory mean_resizing_embeddings model_type
        processor_type ray_num_workers ray_run_name resize_token_embeddings_to_32x resources_per_worker ring_attn_func
        tokenizer_type tokenizer_use_fast type_of_model""",
    ),
    *_keys(
        "fsdp_config",
        """auto_wrap_policy backward_prefetch cpu_offload_pin_memory cpu_ram_efficient_loading final_state_dict_type
        forward_prefetch limit_all_gathers min_num_params mixed_precision_policy state_dict_type sync_module_states
        transformer_layer_cls_to_wrap use_orig_params version""",
    ),
    # Axolotl's data pipeline.
    *_keys(
        "",
        """dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor
        dataset_num_proc dataset_prepared_path dataset_processes eval_batch_size push_dataset_to_hub
        remove_unused_columns shuffle_before_merging_datasets skip_prepare_dataset""",
    ),
    # Keys that Axolotl too ignores under GRPO.
    *_keys(
        "",
        """adam_beta3 adam_epsilon2 auto_find_batch_size debug eot_tokens eval_max_new_tokens eval_sample_packing
        eval_table_size excess_length_strategy group_by_length loraplus_lr_embedding max_prompt_len
        neftune_noise_alpha pad_to_sequence_len sample_packing strict train_on_inputs""",
    ),
    *_keys(
        "datasets",
        """chat_template field_input field_instruction field_messages field_output field_system message_field_content
        message_field_role message_property_mappings roles roles_to_train shards train_on_eos train_on_split
        trust_remote_code weight""",
    ),
    # Saving and logging.
    *_keys(
        "",
        """comet_api_key comet_experiment_config comet_experiment_key comet_mode comet_online comet_project_name
        comet_workspace hf_mlflow_log_artifacts hub_strategy include_tokens_per_second loss_watchdog_patience
        loss_watchdog_threshold mlflow_experiment_name mlflow_run_name mlflow_tracking_uri save_safetensors
        trackio_project_name trackio_run_name trackio_space_id use_comet use_mlflow use_trackio wandb_log_model
        wandb_watch""",
    ),
    # How Axolotl's trainers and server move rollouts and weights, and the tuning of features that are refused.
    *_keys(
        "trl",
        """generation_kwargs.do_sample generation_kwargs.include_stop_str_in_output log_multimodal
        replay_recompute_logps reroll_max_groups skip_zero_advantage_batches streaming_min_groups
        streaming_partial_batch use_data_producer use_liger_loss vllm_device vllm_lora_sync vllm_sync_interval""",
    ),
    *_keys("vllm", "device enable_reasoning reasoning_parser serve_module worker_extension_cls"),
]

# Ignoring these would change what is learned. Each with what to do instead.
REFUSED = {
    key: advice
    for advice, keys in {
        "Remove it, or use `adapter: qlora` for a quantised base model": ["load_in_8bit", "gptq"],
        "Remove it: QLoRA uses NF4 with double quantisation": ["bnb_config_kwargs"],
        "Remove it: rlcli trains LoRA, rsLoRA and DoRA": _keys(
            "",
            """lora_alpha_pattern lora_rank_pattern lora_target_parameters peft peft_ensure_weight_tying
            peft_init_lora_weights peft_layer_replication peft_layers_pattern peft_layers_to_transform
            peft_trainable_token_indices relora relora_steps""",
        ),
        "Remove it: all trained weights share one learning rate": _keys(
            "", "embedding_lr embedding_lr_scale loraplus_lr_ratio lr_groups"
        ),
        "Remove it, and use the `adam_` keys and `weight_decay`": ["optim_args", "optim_target_modules"],
        "Use `lr_scheduler: warmup_stable_decay` instead": ["cosine_constant_lr_ratio"],
        "Save a model and tokenizer with that change, and name them in `base_model`": _keys(
            "",
            """added_tokens_overrides model_config model_kwargs overrides_of_model_config overrides_of_model_kwargs
            shrink_embeddings tokenizer_legacy""",
        ),
        "Use an adapter with `lora_modules_to_save` instead": ["unfrozen_parameters"],
        "Use `prompts_per_step` instead": ["batch_size"],
        "Use `system_prompt` in each dataset's entry instead": ["default_system_message"],
        "Use `fsdp_config` or `context_parallel_size` instead": ["tensor_parallel_size"],
        "Remove it: the result goes to the repository's main branch": ["hub_revision"],
        "Remove it: rlcli has a loop and samplers of its own": [
            "trainer_cls",
            *_keys("trl", "generation_kwargs vllm_guided_decoding_regex vllm_structured_outputs_regex"),
        ],
        "Remove it, and write it as a `rollout.environment` or a `rollout.agent`": ["trl.rollout_func"],
        "Remove it: every rollout is trained on in one step only": [
            "trl.replay_buffer_size",
            "trl.reroll_start_fraction",
        ],
    }.items()
    for key in keys
}

# Any other key is off when it is false, 0 or empty.
OFF_VALUES: dict[str, Any] = {
    "embedding_lr_scale": 1,
    "loraplus_lr_ratio": 1,
    "peft_init_lora_weights": True,
    "tensor_parallel_size": 1,
    "hub_revision": "main",
    "trl.reroll_start_fraction": 1,
}

# Other trainers' names for what rlcli can do. They are unknown keys, and the message points to ours.
COUNTERPARTS = {
    "run_name": "wandb_name",
    "max_prompt_length": "sequence_len",
    "max_seq_length": "sequence_len",
    "max_length": "sequence_len",
    "model_name_or_path": "base_model",
    "num_train_epochs": "num_epochs",
    "per_device_train_batch_size": "micro_batch_size",
    "lr_scheduler_type": "lr_scheduler",
    "optim": "optimizer",
    "teacher_model_name_or_path": "teacher.model",
    "steps_per_generation": "objective.n_minibatches",
    "vllm_server_base_url": "vllm.servers",
}
# Configs that once worked elsewhere still carry these, and Axolotl passes over them. So they are never taken for slips.
LEFTOVERS = ("trl.vllm",)

# Values of a dataset's `type` that name a module of Axolotl's own.
SUPERVISED_FORMATS = _keys(
    "",
    """alpaca alpaca_chat alpaca_instruct alpaca_w_system chat_template chatml completion context_qa gpteacher
    input_output jeopardy llama2_chat llama3 metharme oasst orcamini pygmalion reflection sharegpt summarizetldr""",
)

KNOWN_KEYS = {*RENAMED, *CONVERTED, *WITHOUT_EFFECT, *REFUSED}
