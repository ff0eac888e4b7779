"""GRPO as a loop of your own, on rows with `question` and `answer`:

python examples/grpo_loop.py HuggingFaceTB/SmolLM2-135M-Instruct train.jsonl
"""

import json
import sys
from pathlib import Path

import torch

import burnish


def policy_gradient(results):
    """One update for each batch is on-policy, so the ratio is 1 and clipping has nothing to do."""
    ratios = [(result.logprobs - result.logprobs.detach()).exp().sum() for result in results]
    loss = sum(-result.sequence.score * ratio for result, ratio in zip(results, ratios, strict=True))
    return {"policy_loss": burnish.Term(loss, "token", weight=1.0)}


def is_right(text, row):
    return float(str(row["answer"]) in text.replace(".", " ").split()[-1:])


def train(engine, rows, reward=is_right, steps=100, batch_size=8):
    for step in range(steps):
        batch = [rows[(step * batch_size + index) % len(rows)] for index in range(batch_size)]
        groups = engine.sample([row["question"] for row in batch], seed=step + 1)
        means = []
        for row, group in zip(batch, groups, strict=True):
            texts = [engine.tokenizer.decode(one.ids[one.trained], skip_special_tokens=True) for one in group]
            rewards = torch.tensor([reward(text, row) for text in texts], dtype=torch.float64)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            for sequence, advantage in zip(group, advantages.tolist(), strict=True):
                sequence.score = advantage
            means.append(float(rewards.mean()))
        # A sequence with no advantage still counts in the divisor, but need not be computed.
        flat = [sequence for group in groups for sequence in group if sequence.score == 0]
        metrics = engine.forward_backward(groups, policy_gradient, entropy=False, whole_groups=False, skip=flat)
        yield metrics | engine.optim_step() | {"reward": sum(means) / len(means)}


if __name__ == "__main__":
    model, file = sys.argv[1:]
    with burnish.Engine(model=model, optim={"lr": 1e-6}, rollout={"group_size": 8}) as engine:
        for metrics in train(engine, [json.loads(line) for line in Path(file).read_text().splitlines()]):
            print(metrics)
        engine.save("runs/grpo-loop")
