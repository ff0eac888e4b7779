"""Every method under every layout, beside the same run in one process."""

import math
from functools import partial
from pathlib import Path

import torch.distributed as dist
from pytest import approx

import burnish
from burnish.parallel.launcher import launch

from support import agents, tiny

LAYOUTS = {
    **{f"shard-{level}": {"data": 2, "shard": level} for level in ("none", "optimizer", "gradients", "full")},
    "tensor2": {"tensor": 2},
    "tensor2-sequence": {"tensor": 2, "sequence": True},
    "pipeline2": {"pipeline": 2},
    "pipeline4": {"pipeline": 4},
    "data2-pipeline2": {"data": 2, "pipeline": 2, "shard": "full"},
    "data2-tensor2": {"data": 2, "tensor": 2, "shard": "gradients"},
    "pipeline2-tensor2": {"pipeline": 2, "tensor": 2, "sequence": True},
    "tensor8": {"tensor": 8},
    "2x2x2": {"data": 2, "tensor": 2, "pipeline": 2, "shard": "optimizer"},
}
# Five layers divide unevenly, and so do 261 tokens and 50 inner units.
SHAPE = {"num_hidden_layers": 5, "vocab_size": 261, "intermediate_size": 50}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 8}
_OF_THE_LAYOUT = ("seconds", "computed_tokens", "prefill_tokens")
PRELOAD = ["burnish.training.start", "transformers.models.llama.modeling_llama", "peft", "pytest"]


def flat_but_one(prompts, completion_ids, **_):
    """Only one prompt's group has a gradient, so other ranks have nothing to train on."""
    return [reward * ("Is 0" in prompt) for prompt, reward in zip(prompts, tiny.checksum(completion_ids), strict=True)]


def turns_taken(environments, **_):
    return [environment.turns / 10 for environment in environments]


def make_cases(folder):
    """Nine rows in batches of four: the third step has one row, which leaves ranks and stages without any."""
    tied = tiny.make_model(folder / "tied", tie_word_embeddings=True, attention_bias=True, mlp_bias=True, **SHAPE)
    untied = tiny.make_model(folder / "untied", "qwen3", **SHAPE, head_dim=4)
    rows = [
        {"prompt": f"Is {n} {'very ' * (n % 4)}big?", "completion": f"yes, {n}" + "!" * n, "text": "one, " * (n + 1)}
        | {"responses": [f"no{'.' * n}", f"yes, {n}", "no way"], "scores": [0, 2, n % 2]}
        for n in range(9)
    ]
    base = {"model": tied, "data": tiny.write_jsonl(folder / "rows.jsonl", rows), "steps": 3, "batch_size": 4}
    base |= {"device": "cpu", "precision": "fp32", "optim": {"lr": 1e-3, "eps": 1e-5, "weight_decay": 0.1}}
    judge = burnish.train(base, method="reward", lm_coef=0.1, steps=1, output=folder / "judge").model
    online = {"reward": tiny.checksum, "rollout": {"group_size": 3, "max_new_tokens": 5, "eos_ids": list(range(3, 40))}}
    critic = {"optim": {"lr": 1e-3, "eps": 1e-5}}
    lora = {"lora": {"rank": 2}, "optim.lr": 1e-2}
    prompts = [{"prompt": row["prompt"]} for row in rows]
    replies = [{"prompt": row["prompt"], "completion": row["completion"]} for row in rows]
    thumbs = [row | {"label": n % 2} for n, row in enumerate(replies[:7])]
    thumbs += [row | {"chosen": "yes", "rejected": "no way"} for row in prompts[7:]]
    # The teachers have other widths, and more and fewer rows than the student. The second cannot take every layout.
    wide = tiny.make_model(folder / "wide", tie_word_embeddings=True, **SHAPE | {"hidden_size": 48, "vocab_size": 275})
    short = tiny.make_model(folder / "short", "scaled", hidden_size=16)
    distill = {"method": "distill", "rollout": online["rollout"]}
    mixed = {"data": replies[::2] + prompts[1::2], "eval_data": replies[:2] + prompts[2:4]}
    cases = {
        "pretrain": {"method": "pretrain", "from_scratch": True, "recompute": True},
        "sft": {"method": "sft", "model": untied, "micro_tokens": 1, "eval_data": base["data"]},
        "reward": {"method": "reward", "reward_model": {"normalizer": "running", "loss": "token"}},
        "reward-frozen": {"method": "reward", "reward_model": {"freeze_backbone": True}},
        "scorelm-lora": {"method": "reward", "lm_coef": 0.5, **lora},
        "dpo-large-pairs": {"method": "dpo", "micro_tokens": 20},
        "dpo-lora": {"method": "dpo", "model": untied, **lora},
        "kto": {"method": "kto", "data": thumbs, "eval_data": thumbs, "micro_tokens": 40, "optim.lr": 3e-3},
        "distill": {**distill, **mixed, "model": untied, "teacher": wide, "distill": {"beta": 0.3}},
        "distill-lora": {**distill, **lora, "data": prompts, "teacher": short},
        "rrhf": {"method": "rrhf", "log": {"statistics_every": 2}},
        "stable_alignment": {"method": "stable_alignment"},
        "grpo-flat": {**online, "reward": flat_but_one},
        "grpo-lora": {**online, **lora, "kl": 0.1, "rl": {"entropy": 0.1}, "ptx": {"data": base["data"]}},
        "ppo": {**online, "method": "ppo", "reward": f"model:{judge}", "bspo": {}, "critic": critic},
        "ppo-head": {**online, "method": "ppo", "critic": {**critic, "model": "head", "head_start": 1}},
        # Pitfall 7: ranks have episodes of different numbers of turns. Their environments stay where they were played.
        "agent": {**online, "reward": turns_taken, "env": agents.Echo, "chat_template": agents.FORGETFUL},
    }
    return {name: base | keys for name, keys in cases.items()}


def run_all(runs):
    """On every rank."""
    outcomes = {}
    for name, keys in runs.items():
        if dist.get_rank() == 0:
            print("running", name, flush=True)
        outcomes[name] = burnish.train(keys)
    return outcomes


def train_together(runs, ranks):
    """One set of processes serves all the runs, since starting them takes longer than a run."""
    return launch(partial(run_all, runs), ranks, "cpu", 120, PRELOAD)


def assert_same_curve(actual, expected, label=""):
    for ours, theirs in zip(actual.metrics + actual.evaluations, expected.metrics + expected.evaluations, strict=True):
        ours, theirs = ({k: v for k, v in m.items() if k not in _OF_THE_LAYOUT} for m in (ours, theirs))
        close = {k: v if v is None or isinstance(v, str) else approx(v, rel=1e-4, abs=2e-5) for k, v in theirs.items()}
        assert ours == close, label
    ours, theirs = tiny.weights(Path(actual.model)), tiny.weights(Path(expected.model))
    assert ours.keys() == theirs.keys(), label
    assert max(float((ours[name] - theirs[name]).abs().max()) for name in ours) < 2e-4, label


# Each case and each layout of up to four ranks, at least once.
SUBSET = {
    "shard-none": ["grpo-flat", "reward", "kto"],
    "shard-optimizer": ["rrhf", "ppo-head"],
    "shard-gradients": ["grpo-flat", "dpo-lora"],
    "shard-full": ["agent", "ppo", "dpo-large-pairs", "scorelm-lora", "distill"],
    "tensor2": ["grpo-lora", "stable_alignment", "distill-lora"],
    "tensor2-sequence": ["pretrain", "dpo-lora"],
    "pipeline2": ["dpo-large-pairs", "ppo-head", "reward-frozen"],
    "pipeline4": ["sft"],
    "data2-pipeline2": ["grpo-flat"],
    "data2-tensor2": ["rrhf"],
    "pipeline2-tensor2": ["agent", "ppo", "distill"],
}


def ranks_of(layout):
    return math.prod(LAYOUTS[layout].get(axis, 1) for axis in ("data", "tensor", "pipeline"))
