format: 2
method: sft
model: start
tokenizer: null
from_scratch: false
trust_remote_code: false
data: pairs.jsonl
eval_data: null
columns: {}
system_prompt: Hi.
chat_template: auto
template_kwargs: {}
template_date: null
output: sft-lora
steps: 3
epochs: null
start_step: 0
save: true
batch_size: 2
batch_tokens: null
drop_last: false
micro_tokens: 16384
max_length: null
overlong: auto
shuffle: true
seed: 0
device: cpu
precision: fp32
tf32: false
save_precision: fp32
forward: auto
recompute: false
objective: null
lora:
  rank: 2
  alpha: 4.0
  dropout: 0.0
  targets:
  - all-linear
  save_base: false
optim:
  lr: 0.01
  schedule: constant
  warmup: 0.0
  decay_steps: null
  decay_epochs: null
  counting: done
  hold: 1
  min_lr: 0.0
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-05
  weight_decay: 0.0
  no_decay: null
  state: null
  clip: 1.0
  loss_scale:
    initial: 65536.0
    min: 1.0
    max: 16777216.0
    growth_interval: 1000
eval:
  every: 0
  every_epochs: 0
  split: 0.3
  limit: null
  against: null
checkpoint:
  every: 50
  every_epochs: 0
  keep: 1
log:
  every: 1
  bar: true
  links: []
  statistics_every: 0
  trackers: []
  project: null
  name: null
  group: null
parallel:
  data: 1
  tensor: 1
  pipeline: 1
  shard: none
  sequence: false
  offload: []
  timeout: 1800.0
cluster:
  address: null
  cpus: null
  trainer_resources: {}
  producer_resources: {}
