# Run sft.yaml first.
method: dpo
model: runs/sft/model
data: examples/data/pairs.jsonl
eval: {split: 0.25}
epochs: 3
dpo: {beta: 0.1}
