import pytest
import tiny
import torch
from test_forward import results_and_gradients
from test_graphs import assert_stock_samples, write
from test_sampler import MANY_ENDS
from torch.testing import assert_close

import burnish
from burnish.model import fusion
from burnish.model.flex_attention import FlexAttention
from burnish.rollout import graphs
from burnish.rollout.builtin import TreeSampler

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 128}  # FlexAttention needs heads of 16 dimensions or more


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "window", "capped", "scaled"])
def test_flex_attention_and_compiled_layers_give_the_plain_gradients(tmp_path, capsys, architecture):
    path = tiny.make_model(tmp_path / "model", architecture, initializer_range=0.05, **WIDE)
    fast, plain = tiny.load(path, "cuda"), tiny.load(path, "cuda", forward="plain")
    assert fast.backend is FlexAttention
    for scale in (1, 9, 14):
        sequences = tiny.branching_sequences(scale=scale)
        assert_close(
            results_and_gradients(fast, sequences), results_and_gradients(plain, sequences), atol=2e-4, rtol=1e-3
        )
    assert "slower" not in capsys.readouterr().err


@pytest.mark.parametrize(("precision", "gap"), [("fp32", 1e-3), ("bf16", 0.15)])
def test_grpo_trains_and_resumes_with_float32_weights(tmp_path, grpo, capsys, precision, gap):
    path = tiny.make_model(tmp_path / "model", initializer_range=0.05, **WIDE)
    keys = grpo | {"model": path, "device": "cuda", "precision": precision, "kl": 0.1, "rollout.passes": 2}
    burnish.train(keys)
    outcome = burnish.train(keys, steps=5)
    assert [line["step"] for line in outcome.metrics] == [1, 2, 3, 4, 5]
    assert all(line["logprob_gap"] < gap and line["grad_norm"] > 0 for line in outcome.metrics)
    assert {weight.dtype for weight in tiny.weights(outcome.model).values()} == {torch.float32}
    assert "slower" not in capsys.readouterr().err and not fusion._failed


@pytest.mark.parametrize("architecture", ["qwen3", "window", "capped"])
def test_cuda_graphs_draw_what_the_stock_decoder_draws(tmp_path, monkeypatch, capsys, architecture):
    path = tiny.make_model(tmp_path / "model", architecture, initializer_range=0.05, **WIDE)
    model = tiny.load(path, "cuda", rollout={"eos_ids": MANY_ENDS})
    monkeypatch.setattr(graphs, "_FEWEST_ROWS", 2)
    assert TreeSampler(model, model.backend, 120).graphed
    for cache_tokens in (120, 10**5):
        assert_stock_samples(model, write(model, cache_tokens=cache_tokens), atol=1e-3, cache_tokens=cache_tokens)
    assert "CUDA graphs" not in capsys.readouterr().err


def test_a_model_that_cannot_be_captured_still_samples(tmp_path, capsys):
    model = tiny.load(tiny.make_model(tmp_path / "model", initializer_range=0.05, **WIDE), "cuda")
    model.network.model.norm.register_forward_hook(lambda _, __, output: output + 0 * output.max().item())
    assert_stock_samples(model, write(model))
    assert "without CUDA graphs" in capsys.readouterr().err
    assert torch.rand(1, device="cuda").item() < 1  # a broken capture would leave the generator unusable
