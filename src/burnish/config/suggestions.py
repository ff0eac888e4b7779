"""What an unknown key may have meant: one of ours, misspelt or in the wrong section, or TRL's or verl's name for it."""

import difflib
from collections.abc import Mapping, Sequence

from burnish.config.methods import KEY_METHODS

_WHOLE_BATCH = "batch_size: It is the whole step's, over all devices, and counts prompts. Micro-batches are automatic."
_MICRO_BATCH = "micro_tokens: It counts tokens, is automatic, and changes no result."
# Their names, by as much of their end as tells them apart, and our key with any remark. With no key, there is only the
# remark. Of several keys, the method's own is meant.
_ANSWERS = {
    "model_name_or_path model_name model.path": "model",
    "model_revision": "revision",
    "processing_class": "tokenizer",
    "train_dataset dataset dataset_name train_files": "data",
    "dataset_revision": "data.revision",
    "dataset_config": "data.subset",
    "eval_dataset val_files": "eval_data",
    "dataset_text_field prompt_key": "columns: Write columns.text=NAME or columns.prompt=NAME.",
    "chat_template_path": "chat_template",
    "chat_template_kwargs apply_chat_template_kwargs": "template_kwargs",
    "max_seq_length max_model_len vllm_max_model_length": "max_length",
    "shuffle_dataset": "shuffle",
    "output_dir default_local_dir": "output",
    "overwrite_output_dir": "afresh",
    "max_steps total_training_steps": "steps",
    "num_train_epochs num_epochs total_epochs": "epochs",
    "per_device_train_batch_size gradient_accumulation_steps train_batch_size ppo_mini_batch_size": _WHOLE_BATCH,
    "per_device_eval_batch_size ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu": _MICRO_BATCH,
    "log_prob_micro_batch_size_per_gpu micro_batch_size use_dynamic_bsz": _MICRO_BATCH,
    "bf16 fp16 dtype torch_dtype": "precision: It is auto, fp32, bf16 or fp16.",
    "use_cpu": "device",
    "gradient_checkpointing enable_gradient_checkpointing": "recompute",
    "load_in_4bit bnb_4bit_quant_type quantization_config": "quantize: Write quantize=nf4.",
    "learning_rate actor.optim.lr": "optim.lr",
    "lr_scheduler_type warmup_style": "optim.schedule",
    "warmup_steps warmup_ratio lr_warmup_steps lr_warmup_steps_ratio": "optim.warmup",
    "max_grad_norm grad_clip": "optim.clip",
    "adam_beta1 adam_beta2": "optim.betas",
    "adam_epsilon": "optim.eps",
    "peft_config use_peft": "lora: lora={} turns it on.",
    "r lora_r lora_rank": "lora.rank",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "target_modules lora_target_modules": "lora.targets",
    "save_steps save_freq save_strategy": "checkpoint.every",
    "save_total_limit max_actor_ckpt_to_keep": "checkpoint.keep",
    "metric_for_best_model load_best_model_at_end greater_is_better": "checkpoint.best: It names the metric.",
    "early_stopping_patience": "eval.patience",
    "eval_steps eval_strategy test_freq": "eval.every",
    "num_generations_eval val_kwargs.n": "eval.samples",
    "val_kwargs.temperature": "eval.temperature",
    "logging_steps": "log.every",
    "report_to trainer.logger": "log.trackers",
    "run_name experiment_name": "log.name",
    "project_name": "log.project",
    "log_completions": "log.samples",
    "n_gpus_per_node num_processes": "parallel.data",
    "deepspeed fsdp fsdp_config actor.strategy": "parallel.shard",
    "param_offload optimizer_offload": "parallel.offload",
    "beta": "dpo.beta kto.beta distill.beta kl",
    "loss_type": "dpo.variant rl.preset",
    "simpo_gamma": "dpo.margin",
    "center_rewards_coefficient": "reward_model.regularization",
    "teacher_model teacher_model_name_or_path": "teacher",
    "lmbda": "distill.on_policy",
    "reward_funcs reward_function custom_reward_function.path custom_reward_function.name": "reward",
    "reward_weights": "reward.weight",
    "environment_factory": "env",
    "rollout_func": "agent",
    "function_tool_path tool_config_path": "tools",
    "max_tool_calling_iterations max_assistant_turns": "rollout.max_turns",
    "max_tool_response_length": "rollout.max_result_chars",
    "sandbox_fusion.url": "sandbox.url",
    "num_generations rollout.n": "rollout.group_size",
    "max_completion_length max_response_length max_tokens": "rollout.max_new_tokens",
    "max_prompt_length": "rollout.max_prompt_tokens",
    "temperature": "rollout.temperature",
    "num_iterations ppo_epochs num_ppo_epochs": "rollout.passes",
    "steps_per_generation generation_batch_size": "rollout.steps_per_round",
    "use_vllm vllm_mode rollout.name": "rollout.engine",
    "vllm_gpu_memory_utilization gpu_memory_utilization": "rollout.gpu_share",
    "vllm_tensor_parallel_size tensor_model_parallel_size": "rollout.tensor",
    "kl_coef kl_loss_coef use_kl_loss": "kl",
    "use_kl_in_reward": "rl.kl_in",
    "epsilon cliprange clip_ratio clip_ratio_low": "rl.clip",
    "epsilon_high clip_ratio_high": "rl.clip_high",
    "entropy_coef entropy_coeff": "rl.entropy",
    "loss_agg_mode": "rl.average",
    "scale_rewards norm_adv_by_std_in_grpo": "rl.scale",
    "importance_sampling_level": "rl.ratio",
    "vllm_importance_sampling_correction vllm_importance_sampling_mode rollout_is": "rl.importance",
    "mask_truncated_completions": "rl.truncated: Write rl.truncated=mask.",
    "adv_estimator": "method: It is ppo or grpo, and rl.preset has GRPO's variants.",
    "cliprange_value": "critic.clip",
    "vf_coef": "critic.weight",
    "critic_warmup": "critic.head_start",
    "packing padding_free use_remove_padding": ": no batch is padded.",
    "assistant_only_loss completion_only_loss": ": only the replies are trained.",
    "resume_from_checkpoint resume_mode": ": the same command again resumes.",
    "precompute_ref_log_probs": ": the reference's log-probs are computed once.",
    "remove_unused_columns": ": rewards get every column.",
    "disable_dropout": ": a model's own dropout is always off.",
    "use_liger_kernel use_liger attn_implementation": ": the fast paths are chosen for you.",
    "push_to_hub hub_model_id": ": burnish export --push ORG/NAME uploads a model.",
}
OTHER_NAMES = {name: answer for names, answer in _ANSWERS.items() for name in names.split()}
_LEAST_LIKENESS = 0.75


def answer_to(key: str, known: Sequence[str], method: object) -> str:
    """A sentence or two that follow "Unknown key"."""
    key = key.lower().replace("-", "_").lstrip("_")
    own = [name for name in known if _is_for(name, method)]
    endings = [key.split(".", depth)[-1] for depth in range(key.count(".") + 1)]
    theirs = next((ending for ending in endings if ending in OTHER_NAMES), None)
    if theirs and (answer := _our_name(OTHER_NAMES[theirs], [*own, *known])):
        return answer
    nearest = max([*own, *known], key=lambda candidate: _likeness(key, candidate))  # of equals, the first
    near_names = difflib.get_close_matches(endings[-1], OTHER_NAMES, 1, max(0.85, _likeness(key, nearest)))
    if near_names and (answer := _our_name(OTHER_NAMES[near_names[0]], own)):
        return answer
    if _likeness(key, nearest) >= _LEAST_LIKENESS:
        return f"Did you mean '{nearest}'?"
    section = key.rpartition(".")[0]
    if siblings := [name.rpartition(".")[2] for name in known if section and name.rpartition(".")[0] == section]:
        return f"{section} has {', '.join(siblings)}."
    return "No key is like it. docs/keys.md lists them all."


def _our_name(answer: str, known: Sequence[str]) -> str | None:
    keys, _, remark = answer.partition(": ")
    if not keys:
        return f"Remove it: {remark}"
    key = next((name for name in known if name in keys.split()), None)
    return key and f"Did you mean '{key}'? {remark}".rstrip()


def _likeness(key: str, candidate: str) -> float:
    """The last part counts most, since a key is often put in the wrong section."""
    pairs = ((key, candidate), (key.rpartition(".")[2], candidate.rpartition(".")[2]))
    whole, last = (difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)
    return max(whole if key.count(".") < candidate.count(".") else 0, (whole + 4 * last) / 5)


def _is_for(key: str, method: object) -> bool:
    methods = KEY_METHODS.get(key) or KEY_METHODS.get(key.partition(".")[0])
    return not methods or method in methods


def whole_keys(key: str, value: object, depth: int = 6) -> list[str]:
    """verl's keys are nested under sections that are unknown here, and their last parts tell what they are."""
    if not isinstance(value, Mapping) or not value or not depth or key in OTHER_NAMES:
        return [key]
    return [whole for name, inner in value.items() for whole in whole_keys(f"{key}.{name}", inner, depth - 1)]
