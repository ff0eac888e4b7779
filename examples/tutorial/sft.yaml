method: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/tickets-sft
data: examples/data/tickets.csv
columns: {prompt: ticket, answer: team, ignore: first_sent_to}
system_prompt: "Name the team for this ticket: billing, shipping, account or technical."
lora: {}
optim: {lr: 1e-3}
epochs: 4
eval: {split: 0.3, every_epochs: 1}
checkpoint: {best: loss}
log: {every: 11}
