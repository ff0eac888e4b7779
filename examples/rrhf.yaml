# Run sft.yaml first.
method: rrhf
model: runs/sft/model
data: examples/data/ratings.jsonl
epochs: 3
rrhf: {length_penalty: 1.0, weight: 1.0}
