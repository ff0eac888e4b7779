# `burnish export --merge runs/sft-lora DIR` then gives a model with the adapter folded in.
method: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/data/chats.jsonl
output: runs/sft-lora
epochs: 3
lora: {rank: 16, alpha: 32, dropout: 0.05}
