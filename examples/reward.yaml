# Run sft.yaml first. Add `lm_coef: 0.01` for a ScoreLM.
method: reward
model: runs/sft/model
data: examples/data/pairs.jsonl
eval: {split: 0.25}
epochs: 3
reward_model: {regularization: 0.001}
