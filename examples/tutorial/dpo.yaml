method: dpo
model: runs/tickets-sft
output: runs/tickets-dpo
data: examples/data/tickets.csv
columns: {prompt: ticket, chosen: team, rejected: first_sent_to}
lora: {}
optim: {lr: 1e-4}
eval: {split: 0.3}
log: {every: 11}
