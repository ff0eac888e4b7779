"""DPO as a loop of your own, on rows with `prompt`, `chosen` and `rejected`:

python examples/dpo_loop.py HuggingFaceTB/SmolLM2-135M-Instruct examples/data/pairs.jsonl
"""

import json
import sys
from pathlib import Path

from torch.nn.functional import logsigmoid

import burnish

BETA = 0.1


def dpo(results):
    """Gets one pair at a time. Its prompt is computed once for both sides."""
    chosen, rejected = (result.logprobs.sum() - result.sequence.attached["reference"] for result in results)
    margin = BETA * (chosen - rejected)
    return {
        "preference_loss": burnish.Term(-logsigmoid(margin), "group", weight=1.0),
        "accuracy": burnish.Term((margin > 0).float(), "group"),
    }


def train(engine, rows, batch_size=8):
    reference = engine.reference()
    for start in range(0, len(rows), batch_size):
        pairs = [
            [engine.encode(row["prompt"], row["chosen"]), engine.encode(row["prompt"], row["rejected"])]
            for row in rows[start : start + batch_size]
        ]
        for result in reference.forward(pairs):
            result.sequence.attached["reference"] = result.logprobs.sum()
        yield engine.forward_backward(pairs, dpo, entropy=False) | engine.optim_step()


if __name__ == "__main__":
    model, file = sys.argv[1:]
    with burnish.Engine(model=model, lora={"rank": 16}, optim={"lr": 2e-5}) as engine:
        for metrics in train(engine, [json.loads(line) for line in Path(file).read_text().splitlines()]):
            print(metrics)
        engine.save("runs/dpo-loop")
