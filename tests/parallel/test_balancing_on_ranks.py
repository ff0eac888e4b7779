"""The balancing loss and the experts' loads are the whole step's under every layout."""

import burnish

from support.families import make_family
from support.layouts import LAYOUTS, assert_same_curve, train_together

# The second step has one row, which leaves a rank or a stage with a filler that must not count.
ROWS = [{"prompt": f"Is {n} {'very ' * n}big?", "completion": "yes" + "!" * n} for n in range(4)]
KEYS = {"method": "sft", "data": ROWS, "steps": 2, "batch_size": 3, "device": "cpu", "precision": "fp32"}
KEYS |= {"optim": {"lr": 1e-3, "eps": 1e-4}, "router_aux_loss_coef": 1.0}


def test_two_ranks_agree_with_one(tmp_path):
    keys = KEYS | {"model": make_family(tmp_path / "model", "mixtral")}
    layouts = ("shard-none", "shard-full", "tensor2", "tensor2-sequence", "pipeline2")
    runs = {name: keys | {"parallel": LAYOUTS[name], "output": name} for name in layouts}
    runs["eager"] = runs["shard-full"] | {"forward": "plain", "output": "eager"}
    alone = burnish.train(keys, output="alone")
    assert all(line["balance_loss"] > 1 for line in alone.metrics)
    for name, outcome in train_together(runs, 2).items():
        assert_same_curve(outcome, alone, name)
