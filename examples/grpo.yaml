# Run dpo.yaml and reward.yaml first.
method: grpo
model: runs/dpo/model
data: task:arithmetic
reward: [number, {source: "model:runs/reward/model", weight: 0.1}]
steps: 20
batch_size: 4
kl: 0.02
optim: {lr: 1.0e-5}
rollout: {group_size: 8, max_new_tokens: 24}
eval: {limit: 32}
