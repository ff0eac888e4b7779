# Run dpo.yaml first. The model from before it learns from the one after it, on its own samples.
method: distill
model: runs/sft/model
teacher: runs/dpo/model
data: task:arithmetic
distill: {beta: 1, on_policy: true}
steps: 20
optim: {lr: 1.0e-5}
rollout: {max_new_tokens: 24}
eval: {limit: 32}
