"""Mixtures of experts on the pretend GPU."""

import sys

import pytest

if "support.pretend_cuda" not in sys.modules:
    pytest.skip("scripts/test-pretend-gpu runs these", allow_module_level=True)

import torch

import burnish
from burnish.model import experts
from burnish.sampling import graphs, paged

from support.families import make_family
from support.pretend_cuda import Graph, waits

ON_GPU = {"device": "cuda", "precision": "bf16", "save": False}


@pytest.mark.parametrize("lora", [None, {"targets": ["experts"]}])
def test_gpt_oss_trains_and_samples_with_graphs_and_its_experts_in_bf16(grpo, capsys, monkeypatch, lora):
    monkeypatch.setattr(paged, "_MOST_SPLITS", 1)  # Triton's interpreter takes its time for each program of a launch
    monkeypatch.setattr(graphs, "_FEWEST_ROWS", 2)
    forward, types, casts = experts._WithMatrices.__init__, set(), set()

    def noted(self, module, matrices):
        types.update((weight.dtype, weight.device.type) for weight in matrices.values())
        if torch.cuda.is_current_stream_capturing():
            casts.add(matrices is module.cast_matrices)
        forward(self, module, matrices)

    monkeypatch.setattr(experts._WithMatrices, "__init__", noted)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.05}
    keys = grpo | ON_GPU | {"model": make_family("model", "gpt_oss", **sizes), "lora": lora}
    Graph.replays = 0
    [line] = burnish.train(keys, steps=1, batch_size=1, rollout={"group_size": 2, "max_new_tokens": 3}).metrics
    assert "which is slower" not in capsys.readouterr().err and Graph.replays
    assert line["logprob_gap"] < 0.05 and line["grad_norm"] > 0
    assert types == {(torch.bfloat16, "cuda")} and casts == {not lora}  # no token casts the weights again


def test_the_balancing_loss_equals_the_cpus_and_adds_no_wait_for_each_micro_batch(offline):
    keys = offline | {
        "method": "sft",
        "model": make_family("model", "mixtral"),
        "router_aux_loss_coef": 1.0,
        "steps": 1,
    }
    lines, totals = [], []
    for micro_tokens in (1000, 20):
        waits.clear()
        lines += burnish.train(keys | ON_GPU, micro_tokens=micro_tokens, output=f"run-{micro_tokens}").metrics
        totals.append(sum(count for place, count in waits.items() if "routing" in place or "transfer" in place))
    [expected] = burnish.train(keys, save=False).metrics
    assert totals[0] == totals[1] > 0, waits
    for name in ("balance_loss", "grad_norm", "expert_load_max"):
        assert [line[name] for line in lines] == pytest.approx([expected[name]] * 2, rel=0.05)
