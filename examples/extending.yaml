method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {path: examples/data/sums.jsonl, layout: "examples/extending.py:layout"}
reward: examples/extending.py:closeness
objective: examples/extending.py:best_of_group
output: runs/extending
steps: 4
batch_size: 2
rollout: {max_new_tokens: 16}
