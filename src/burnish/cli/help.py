"""The keys that most runs need, for `burnish train --help`."""

COMMON_KEYS = {
    "method": "sft, dpo, kto, reward, grpo (the default), ppo, distill, pretrain, rrhf or stable_alignment",
    "model": "A hub id, a model folder or a run",
    "data": "A file, a folder or a hub id",
    "output": "The run's folder; by default runs/METHOD",
    "steps, epochs": "How long; by default one epoch",
    "batch_size": "Rows per step, over all devices",
    "optim.lr": "The learning rate; each method has its default",
    "max_length": "Tokens per sequence",
    "lora.rank": "Trains an adapter in place of the weights",
    "eval_data, eval.split": "Rows to evaluate on, or a share to hold out",
    "parallel.data": "How many devices",
    "reward": "RL: number, boxed, code, model:PATH, judge:URL or file.py:function",
    "rollout.group_size": "RL: completions per prompt",
    "rollout.max_new_tokens": "RL: tokens per completion",
    "kl": "RL: the weight of the KL to the starting model",
    "tools, env, agent": "RL: multi-turn episodes",
}


def training_help() -> str:
    """A paragraph that starts with \\b is printed as it is."""
    width = max(map(len, COMMON_KEYS)) + 2
    keys = "\n".join(f"  {names:{width}}{meaning}" for names, meaning in COMMON_KEYS.items())
    example = "burnish train method=sft model=Qwen/Qwen3-0.6B data=chats.jsonl lora.rank=16"
    closing = "burnish check tries the same words without training. docs/keys.md lists every key."
    return f"\b\nExample:\n  {example}\n\n\b\nCommon keys:\n{keys}\n\n{closing}"
