# A small Llama from random weights. To continue a trained model, name it and drop `tokenizer`.
method: pretrain
model: examples/small-llama.json
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/data/text.txt
max_length: 64
epochs: 20
optim: {lr: 1.0e-3, schedule: cosine, warmup: 0.05, weight_decay: 0.1}
