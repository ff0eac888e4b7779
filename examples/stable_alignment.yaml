# Run sft.yaml first.
method: stable_alignment
model: runs/sft/model
data: examples/data/ratings.jsonl
epochs: 3
stable_alignment: {margin: 0.5}
