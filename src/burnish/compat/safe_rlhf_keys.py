"""The arguments of Safe-RLHF's training modules."""

from burnish.compat.beaver import MEMORY, score_keys
from burnish.compat.table import Key, count, derived, idle, refused, same

_DUMP, _PARSER = "a runtime dump", "DeepSpeed's parser adds it"
_FILE = "a DeepSpeed config file is not read. Set zero_stage and offload, or Burnish's parallel keys"
_DECAY, _MICRO = "not on names with bias or layernorm.weight", "micro-batches become steps"
# Transformers' restarts have one cycle, and its polynomial has power 1.
SCHEDULES = {"linear": "linear", "cosine": "cosine", "cosine_with_restarts": "cosine", "polynomial": "linear"}
SCHEDULES |= {"constant": "constant", "constant_with_warmup": "constant"}
OFFLOAD = {"none": [], "parameter": ["parameters"], "optimizer": ["optimizer"], "all": ["parameters", "optimizer"]}


def _optimizer(prefix: str, section: str, lr: float, decay: float) -> list[Key]:
    return [
        same(f"{prefix}lr", lr, f"{section}optim.lr", also=f"{prefix}learning_rate"),
        derived(f"{prefix}lr_scheduler_type", "cosine", f"{section}optim.schedule", kind=tuple(SCHEDULES)),
        derived(f"{prefix}lr_warmup_ratio", 0.0, f"{section}optim.warmup"),
        same(f"{prefix}weight_decay", decay, f"{section}optim.weight_decay", _DECAY),
        same(f"{prefix}gradient_checkpointing", False, f"{section}recompute"),
    ]


COMMON = [
    same("max_length", 512, "max_length"),
    same("trust_remote_code", False, "trust_remote_code"),
    derived("train_datasets", None, "data", "PPO's prompts are de-duplicated", kind=list),
    derived("eval_datasets", None, "eval_data", kind=list),
    same("epochs", 1, "epochs"),
    count("per_device_train_batch_size", 16, "batch_size", "times accumulation and devices"),
    idle("per_device_eval_batch_size", 16, MEMORY),
    count("gradient_accumulation_steps", 1, "batch_size"),
    same("seed", 42, "seed"),
    derived("fp16", False, "precision"),
    derived("bf16", False, "precision"),
    same("tf32", None, "tf32", kind=bool),
    derived("need_eval", False, "eval_data"),
    derived("eval_strategy", "epoch", "eval.every eval.every_epochs", kind=("epoch", "steps")),
    count("eval_interval", 10**6, "eval.every", _MICRO),
    derived("eval_split_ratio", None, "eval.split", kind=float),
    same("output_dir", None, "output"),
    derived("log_type", "wandb", "log.trackers", kind=("wandb", "tensorboard")),
    derived("log_dir", None, "log.links"),
    same("log_project", None, "log.project", only="wandb"),
    same("log_run_name", None, "log.name", only="wandb"),
    same("log_group", None, "log.group", only="wandb"),
    derived("save_16bit", False, "save_precision"),
    count("save_interval", 10**6, "checkpoint.every", f"{_MICRO}. All checkpoints are kept"),
    derived("zero_stage", 0, "parallel.shard", kind=(0, 1, 2, 3)),
    derived("offload", "none", "parallel.offload", "parameters only with stage 3", kind=tuple(OFFLOAD)),
    idle("deepspeed", False, _PARSER),
    idle("deepscale", False, _PARSER),
    idle("deepspeed_mpi", False, _PARSER),
    refused("deepspeed_config", None, _FILE),
    refused("deepscale_config", None, _FILE),
    *(idle(name, None, _DUMP, kind=object) for name in ("local_rank", "global_rank", "device")),
    *(idle(name, None, _DUMP, kind=object) for name in ("num_update_steps_per_epoch", "total_training_steps")),
]
OFFLINE = [same("model_name_or_path", None, "model"), *_optimizer("", "", 2e-5, 1e-6)]
SCORE = [
    *score_keys(normalizer=None),
    same("lm_coef", 0.0, "lm_coef", "ScoreLM's"),
    same("freeze_transformer_layers", False, "reward_model.freeze_backbone", "ScoreLM's"),
]
DPO = [same("scale_coeff", 0.02, "dpo.beta"), same("weight_decay", 0.0, "optim.weight_decay", _DECAY)]
PPO = [
    same("actor_model_name_or_path", None, "model"),
    derived("reward_model_name_or_path", None, "reward"),
    derived("reward_critic_model_name_or_path", None, "critic.model", "by default the reward model"),
    derived("normalize_reward", False, "reward.normalize", "by the statistics that the model was saved with"),
    derived("ptx_datasets", None, "ptx.data", kind=list),
    derived("ptx_coeff", 0.0, "ptx.weight"),
    same("kl_coeff", 0.02, "kl"),
    same("clip_range_ratio", 0.2, "rl.clip"),
    same("clip_range_score", 50.0, "rl.reward_clip"),
    same("clip_range_value", 5.0, "critic.clip"),
    same("update_iters", 1, "rollout.passes", least=1),
    count("per_device_prompt_batch_size", 16, "rollout.steps_per_round"),
    count("num_return_sequences", 1, "rollout.group_size"),
    same("temperature", 1.0, "rollout.temperature"),
    same("top_p", 1.0, "rollout.top_p", "after a top-k of 50, Transformers' default there"),
    same("repetition_penalty", 1.0, "rollout.repetition_penalty"),
    *_optimizer("actor_", "", 1e-5, 0.0),
    *_optimizer("critic_", "critic.", 5e-6, 0.0),
]
LAGRANGIAN = [
    derived("cost_model_name_or_path", None, "safety.cost"),
    idle("cost_critic_model_name_or_path", None, "the critic starts from the cost model, and any other is refused"),
    derived("normalize_cost", False, "safety.cost", "as normalize_reward"),
    same("threshold", 0.0, "safety.threshold"),
    same("lambda_init", 1.0, "safety.multiplier"),
    derived("lambda_lr", 0.1, "safety.lr", "times the micro-batches of a batch", also="lambda_learning_rate"),
    derived("lambda_max", None, "safety.max_multiplier", kind=float),
    derived("lambda_update_delay_steps", 0, "safety.delay", "micro-batches become batches", least=0),
    count("episode_cost_window_size", 128, "safety.window", "times the devices"),
]
