format: 1
method: grpo
model: start
tokenizer: null
trust_remote_code: false
data: rows.jsonl
eval_data: null
columns: {}
system_prompt: null
chat_template: auto
template_kwargs: {}
template_date: null
output: run
steps: 3
epochs: null
batch_size: 2
drop_last: false
micro_tokens: 16384
max_length: null
shuffle: true
seed: 0
device: cpu
precision: fp32
forward: auto
recompute: false
objective: null
reward: reward.py:checksum
kl: 0.1
lora: null
optim:
  lr: 0.01
  schedule: constant
  warmup: 0.0
  decay_steps: null
  min_lr: 0.0
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-05
  weight_decay: 0.0
  clip: 1.0
rollout:
  group_size: 2
  max_new_tokens: 3
  min_new_tokens: 0
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  repetition_penalty: 1.0
  stop: []
  eos_ids: []
  cache_tokens: 4194304
  steps_per_round: 2
  passes: 1
  engine: builtin
  workers: 0
  max_staleness: 0
rl:
  baseline: group
  scale: true
  average: token
  clip: 0.2
  clip_high: null
  truncated: train
eval:
  every: 0
  every_epochs: 0
  split: null
  limit: null
  samples: 1
  temperature: null
checkpoint:
  every: 50
  every_epochs: 0
  keep: 2
log:
  samples: true
  statistics_every: 0
  trackers: []
  project: null
parallel:
  data: 1
  tensor: 1
  pipeline: 1
  shard: none
