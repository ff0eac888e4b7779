# Run sft.yaml and reward.yaml first, then in another terminal: burnish serve model:runs/reward/model
method: ppo
model: runs/sft/model
data: task:arithmetic
reward: http://127.0.0.1:8731
critic: {model: runs/reward/model, head_start: 2}
ptx: {data: examples/data/chats.jsonl, weight: 0.1}
steps: 10
batch_size: 16
optim: {lr: 1.0e-5}
rl: {normalize_reward: true}
rollout: {max_new_tokens: 16}
eval: {limit: 32}
