"""The keys of PaddleNLP's training scripts."""

from burnish.compat.beaver import MEMORY, score_keys
from burnish.compat.table import Key, count, derived, idle, refused, same

_SCHEDULES = ("linear", "cosine", "constant", "constant_with_warmup", "polynomial")
_STRATEGIES = ("no", "steps", "epoch")
_GRANULARITY, _LAST = "gradient checkpointing is by whole layers", "the result is the last step's"
_PARALLELISM, _NOT_CUT = "it tunes Paddle's parallelism", "a prompt is never cut"


def _idle(reason: str, names: str) -> list[Key]:
    return [idle(name, None, reason, kind=object) for name in names.split()]


def _switches(reason: str, names: str) -> list[Key]:
    return [idle(name, None, reason, kind=bool) for name in names.split()]


TRAINER = [
    derived("max_steps", -1, "steps"),
    derived("num_train_epochs", 1, "epochs", "without max_steps"),
    count("per_device_train_batch_size", 8, "batch_size", "B"),
    count("gradient_accumulation_steps", 1, "batch_size", "A"),
    same("dataloader_drop_last", False, "drop_last"),
    same("dataloader_shuffle", True, "shuffle"),
    same("learning_rate", 5e-5, "optim.lr"),
    derived("lr_scheduler_type", "linear", "optim.schedule", kind=_SCHEDULES),
    derived("warmup_steps", 0, "optim.warmup", least=0),
    derived("warmup_ratio", 0.0, "optim.warmup", "without warmup_steps"),
    derived("decay_steps", 0, "optim.decay_steps"),
    derived("lr_end", 1e-7, "optim.min_lr", "for `polynomial`"),
    refused("power", 1.0, "the polynomial schedule is linear. Remove the key"),
    refused("num_cycles", 0.5, "the cosine falls once. Remove the key"),
    refused("optim", "adamw", "the optimizer is AdamW. Remove the key"),
    same("weight_decay", 0.0, "optim.weight_decay", "not on names with bias or norm"),
    derived("adam_beta1", 0.9, "optim.betas"),
    derived("adam_beta2", 0.999, "optim.betas"),
    same("adam_epsilon", 1e-8, "optim.eps"),
    same("max_grad_norm", 1.0, "optim.clip"),
    same("seed", 42, "seed"),
    derived("bf16", False, "precision"),
    derived("fp16", False, "precision"),
    derived("scale_loss", 32768.0, "optim.loss_scale.initial", "with fp16"),
    derived("device", "gpu", "device", "`gpu` takes the accelerator, if there is one", kind=("gpu", "cpu")),
    same("recompute", False, "recompute"),
    derived("tensor_parallel_degree", -1, "parallel.tensor"),
    derived("sequence_parallel", False, "parallel.sequence"),
    derived("pipeline_parallel_degree", -1, "parallel.pipeline"),
    derived("sharding", "", "parallel.shard"),
    derived("sharding_parallel_degree", -1, "parallel.data", "without --devices. At 1 nothing is sharded"),
    derived("offload_optim", False, "parallel.offload"),
    derived("do_train", True, "data", "0 only evaluates"),
    derived("do_eval", False, "eval_data", "without a strategy, by steps"),
    derived("evaluation_strategy", "no", "eval.every eval.every_epochs", kind=_STRATEGIES),
    count("eval_steps", None, "eval.every", "by default logging_steps"),
    derived("save_strategy", "steps", "checkpoint.every checkpoint.every_epochs", kind=_STRATEGIES),
    count("save_steps", 500, "checkpoint.every"),
    count("save_total_limit", None, "checkpoint.keep"),
    derived("load_best_model_at_end", False, "checkpoint.keep", f"all checkpoints are kept, and {_LAST}"),
    derived("benchmark", False, "save eval_data"),
    derived("autotuner_benchmark", False, "from_scratch steps save", "under RL, also completions of full length"),
    same("output_dir", None, "output", "under RL, `policy` there links to the result"),
    derived("report_to", None, "log.trackers", "TensorBoard stands for VisualDL", kind=list),
    derived("logging_dir", None, "log.trackers log.links"),
    derived("run_name", None, "log.name", "for W&B"),
    same("logging_steps", 500, "log.every"),
    derived("disable_tqdm", False, "log.bar"),
    refused("resume_from_checkpoint", None, "a run resumes by itself. Name a Paddle checkpoint as the model instead"),
    refused("overwrite_output_dir", False, "remove the key to resume, and add afresh=true to delete the run instead"),
    *_idle(_LAST, "metric_for_best_model greater_is_better"),
    *_idle(MEMORY, "per_device_eval_batch_size eval_accumulation_steps dataloader_num_workers"),
    *_switches(MEMORY, "release_grads lazy distributed_dataloader"),
    *_idle(_GRANULARITY, "recompute_granularity refined_recompute"),
    *_switches(_GRANULARITY, "recompute_use_reentrant"),
    *_idle("trained weights stay in float32", "fp16_opt_level amp_custom_black_list amp_custom_white_list"),
    *_switches("trained weights stay in float32", "amp_master_grad"),
    *_switches("a kernel switch", "use_flash_attention flash_mask fused_linear fuse_attention_qkv fuse_attention_ffn"),
    *_switches("a kernel switch", "use_fused_rms_norm use_fused_rope use_fused_linear use_fused_head_and_loss_fn"),
    *_switches("a kernel switch", "use_fused_linear_cross_entropy use_sparse_head_and_loss_fn use_fast_layer_norm"),
    *_switches(_PARALLELISM, "tensor_parallel_output fuse_sequence_parallel_allreduce"),
    *_idle(_PARALLELISM, "tensor_parallel_config pipeline_parallel_config virtual_pp_degree"),
    *_idle(_PARALLELISM, "sharding_parallel_config data_parallel_config sequence_parallel_config"),
    *_idle(_PARALLELISM, "ddp_find_unused_parameters"),
    *_switches("checkpoints are whole, and fit any layout", "unified_checkpoint ignore_save_lr_and_optim"),
    *_idle("checkpoints are whole, and fit any layout", "unified_checkpoint_config"),
    *_idle("W&B takes its proxy from HTTPS_PROXY", "wandb_http_proxy"),
    *_idle("metrics.jsonl has every step", "logging_strategy logging_first_step"),
    *_switches("the trace is always on", "skip_profile_timer skip_memory_metrics"),
]
RL = [
    derived("rl_algorithm", "ppo", "method rl.preset", kind=("ppo", "grpo", "reinforce_plus_plus")),
    derived("train_datasets", None, "data", "a named dataset's prompts are de-duplicated"),
    derived("eval_datasets", None, "eval_data"),
    derived("ptx_datasets", None, "ptx.data"),
    derived("prompt_key", "src", "data.columns"),
    derived("response_key", "tgt", "data.columns", also="label_key"),
    derived("chat_template", "none", "chat_template", "for a bare file. The model's name stands for its template"),
    same("actor_model_name_or_path", None, "model"),
    derived("reward_model_name_or_path", None, "reward", "without its stored normaliser; unused with a server"),
    same("critic_model_name_or_path", None, "critic.model", only="ppo", also="reward_critic_model_name_or_path"),
    derived("use_rule_reward", False, "reward", "the rule `number`, after ####"),
    derived("use_rm_server", False, "reward"),
    derived("reward_server", None, "reward"),
    same("max_length", 2048, "max_length", "a prompt that fills it is dropped, not cut"),
    same("max_prompt_len", 4096, "rollout.max_prompt_tokens", "a longer prompt is dropped, not cut"),
    same("max_dec_len", 512, "rollout.max_new_tokens"),
    same("min_dec_len", 1, "rollout.min_new_tokens"),
    same("temperature", 1.0, "rollout.temperature"),
    same("top_p", 1.0, "rollout.top_p"),
    same("repetition_penalty", 1.0, "rollout.repetition_penalty"),
    count("rollout_n", 1, "rollout.group_size", "n", also="num_return_sequences"),
    count("global_batch_size", 8, "rollout.steps_per_round", "a rollout's prompts, in place of P, B and A"),
    derived("global_mini_batch_size", -1, "batch_size", "a step's prompts; by default all", also="mini_batch_size"),
    count("per_device_prompt_batch_size", 16, "rollout.steps_per_round", "P"),
    same("update_iters", 1, "rollout.passes"),
    derived("dynamic_sampling", False, "rl.refill"),
    count("max_gen_batches", 32, "rl.refill"),
    derived("global_gen_batch_size", -1, "rl.refill"),
    derived("min_learning_rate", None, "optim.min_lr", kind=float),
    derived("clip_range_ratio", 0.2, "rl.clip"),
    derived("clip_range_ratio_low", None, "rl.clip", kind=float),
    derived("clip_range_ratio_high", None, "rl.clip_high", kind=float),
    derived("clip_range_score", 10.0, "rl.reward_clip rl.kl_clip", "the first under PPO, the second under GRPO"),
    derived("ptx_coeff", 0.0, "ptx.weight"),
    derived("kl_coeff", 0.02, "kl"),
    derived("kl_loss_coeff", 0.001, "kl", only="grpo"),
    same("entropy_coeff", 0.0, "rl.entropy"),
    refused("pg_loss_coeff", 1.0, "the policy loss has the weight 1. Divide the other weights by yours"),
    derived("enable_overlong_reward_buffer", False, "rl.length_penalty"),
    count("overlong_reward_buffer", 256, "rl.length_buffer"),
    derived("overlong_penalty_factor", 1.0, "rl.length_penalty"),
    same("normalize_reward", False, "rl.normalize_reward"),
    derived("normalize_advantage", False, "rl.whiten rl.baseline"),
    same("clip_range_value", 5.0, "critic.clip", only="ppo"),
    same("critic_learning_rate", None, "critic.optim.lr", "by default the actor's, as below", kind=float, only="ppo"),
    same("critic_weight_decay", None, "critic.optim.weight_decay", kind=float, only="ppo"),
    derived("critic_lr_scheduler_type", None, "critic.optim.schedule", kind=_SCHEDULES, only="ppo"),
    derived("critic_warmup_ratio", None, "critic.optim.warmup", kind=float, only="ppo"),
    derived("critic_min_learning_rate", None, "critic.optim.min_lr", kind=float, only="ppo"),
    same("critic_recompute", None, "critic.recompute", kind=bool, only="ppo"),
    derived("offload_level", "", "parallel.offload", "trained models stay on the device"),
    derived("critic_decay_steps", None, "critic.optim.decay_steps", kind=int, only="ppo"),
    refused("early_stopping", False, "a run goes to its end. Remove the key, and watch eval.jsonl"),
    refused("eos_token", None, "name further stop tokens by their ids instead: rollout.eos_ids=[ID]"),
    *_idle(_GRANULARITY, "critic_recompute_granularity"),
    *_idle(MEMORY, "per_device_rollout_batch_size per_device_logprob_batch_size per_device_reward_batch_size"),
    *_idle(MEMORY, "per_device_value_batch_size rollout_max_num_seqs rollout_continue_batching_batch_size"),
    *_switches("ranks always share the tokens evenly, unpadded", "balance_batch use_remove_padding"),
    *_switches("log-probs and losses are always float32", "use_fp32_compute"),
    *_switches("a kernel switch", "use_fusemt rollout_use_dynamic_insert"),
    *_idle(
        "the trained model itself samples", "eval_mode rollout_tensor_parallel_degree rollout_quant_type quant_type"
    ),
]
LEGACY_RL = [  # where the earlier script's defaults differ
    derived("clip_range_score", 50.0, "rl.reward_clip rl.kl_clip"),
    same("max_prompt_len", None, "rollout.max_prompt_tokens", kind=int),
]
OFFLINE = [
    same("model_name_or_path", None, "model"),
    same("tokenizer_name_or_path", None, "tokenizer"),
    *_switches("nothing is padded", "greedy_zero_padding pad_to_max_length"),
]
_ADAPTERS = "Burnish's only adapter is plain LoRA. Set lora instead"
LORA = [
    derived("lora", False, "lora", "on all linear layers"),
    count("lora_rank", 8, "lora.rank lora.alpha", "alpha is twice the rank"),
    derived("rslora", False, "lora.alpha", "for a scale of 4 / √rank"),
    derived("lora_plus_scale", 1.0, "lora.alpha", "under Adam, a larger scale trains as a larger learning rate for B"),
    refused(
        "lora_path", None, "Paddle's adapters are not read. Merge it with merge_lora_params.py, and name the result"
    ),
    refused("weight_quantize_algo", None, "its formats are Paddle's own. Remove it; quantize=nf4 gives QLoRA"),
    *_switches("a kernel switch", "use_quick_lora"),
]
SFT = [
    derived("dataset_name_or_path", None, "data eval_data", "its train and dev parts"),
    same("max_length", 2048, "max_length"),
    idle("src_length", 1024, _NOT_CUT),
    derived("chat_template", None, "chat_template", "by default the tokenizer's, else none"),
    derived("zero_padding", False, "batch_tokens", "B counts packed rows"),
    derived("continue_training", True, "from_scratch"),
    idle("eval_with_do_generation", False, "evaluation gives the loss, not ROUGE or BLEU"),
    *_switches("evaluation gives the loss, not ROUGE or BLEU", "save_generation_output"),
    *_idle("nothing is padded", "pad_to_multiple_of"),
    *_idle("there is no dropout", "hidden_dropout_prob attention_probs_dropout_prob"),
    *(refused(name, False, _ADAPTERS) for name in ("prefix_tuning", "pissa", "vera", "lokr", "reft", "dislora")),
    *(refused(name, False, _ADAPTERS) for name in ("lora_use_mixer", "use_mora")),
    refused("do_predict", False, "a run writes no predictions. Try its result with: burnish chat RUN"),
    refused("neftune", False, "embeddings get no noise. Remove it"),
    refused("autoregressive", False, "plain text is trained by: burnish train method=pretrain"),
    refused("use_long_sequence_strategies", False, "set the RoPE scaling in the model's config.json instead"),
    refused("use_ssa", False, "attention is always full. Remove it"),
]
PAIRS = [
    derived("train_dataset_path", "./data/train.jsonl", "data", "`src` is used as it is, with no template"),
    derived("dev_dataset_path", "./data/dev.jsonl", "eval_data"),
    same("max_seq_len", 4096, "max_length", "B counts packed rows of this length"),
    idle("max_prompt_len", 2048, _NOT_CUT),
]
DPO = [
    derived("loss_type", "sigmoid", "dpo.variant", kind=("sigmoid", "simpo", "orpo"), also="dpo_loss_type"),
    derived("beta", 0.1, "dpo.beta", only="sigmoid simpo", also="dpo_beta"),
    same("simpo_gamma", 0.5, "dpo.margin", only="simpo"),
    derived("pref_loss_ratio", 1.0, "dpo.beta", "for orpo; otherwise it must be 1"),
    same("sft_loss_ratio", 0.0, "dpo.sft_weight", only="sigmoid simpo"),
    idle("reference_free", False, "simpo and orpo have no reference, and sigmoid needs one"),
    derived("rslora_plus", False, "lora.alpha", "rslora, with a lora_plus_scale of 4"),
    refused("lora_alpha", -1, "PaddleNLP derives it from the rank. Remove it, or set lora.alpha=..."),
    refused("label_smoothing", 0.0, "labels are not smoothed. Set it to 0", also="dpo_label_smoothing"),
    refused("ref_model_update_steps", -1, "the reference stays the starting model. Start a new run to move it"),
]
REWARD = [
    derived("zero_padding", True, "batch_tokens"),
    refused("process_reward", False, "no single step is scored. Train on pairs: burnish train method=reward"),
]
LEGACY_REWARD = [
    derived("train_datasets", None, "data"),
    derived("eval_datasets", None, "eval_data"),
    same("max_length", 2048, "max_length"),
    *score_keys(normalizer="ExponentialMovingAverage"),
]
