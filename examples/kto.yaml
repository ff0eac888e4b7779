# Run sft.yaml first.
method: kto
model: runs/sft/model
data: examples/data/thumbs.jsonl
eval: {split: 0.25}
epochs: 3
kto: {beta: 0.1}
