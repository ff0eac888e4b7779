method: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/data/chats.jsonl
epochs: 3
optim: {schedule: cosine, warmup: 0.03}
