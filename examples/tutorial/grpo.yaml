method: grpo
model: runs/tickets-dpo
output: runs/tickets-grpo
data: examples/data/tickets.csv
columns: {prompt: ticket, ignore: first_sent_to}
reward: {source: examples/tutorial/reward.py:right_team, correctness: true}
lora: {}
optim: {lr: 1e-4}
steps: 20
rollout: {group_size: 8, max_new_tokens: 4}
eval: {split: 0.3, every: 5, temperature: 0, patience: 2}
log: {every: 5}
