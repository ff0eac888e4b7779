import pytest
import tiny
import torch
from test_forward import results_and_gradients
from torch.testing import assert_close

import burnish
from burnish.model.flex_attention import FlexAttention

pytestmark = pytest.mark.gpu
WIDE = {"hidden_size": 128}  # FlexAttention needs heads of 16 dimensions or more


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "window", "capped", "scaled"])
def test_flex_attention_gives_the_plain_gradients(tmp_path, architecture):
    path = tiny.make_model(tmp_path / "model", architecture, initializer_range=0.05, **WIDE)
    fast, plain = tiny.load(path, "cuda"), tiny.load(path, "cuda", forward="plain")
    assert fast.backend is FlexAttention
    for scale in (1, 9, 14):
        sequences = tiny.branching_sequences(scale=scale)
        assert_close(
            results_and_gradients(fast, sequences), results_and_gradients(plain, sequences), atol=2e-4, rtol=1e-3
        )


@pytest.mark.parametrize(("precision", "gap"), [("fp32", 1e-3), ("bf16", 0.15)])
def test_grpo_trains_and_resumes_with_float32_weights(tmp_path, grpo, precision, gap):
    path = tiny.make_model(tmp_path / "model", initializer_range=0.05, **WIDE)
    keys = grpo | {"model": path, "device": "cuda", "precision": precision, "kl": 0.1, "rollout.passes": 2}
    burnish.train(keys)
    outcome = burnish.train(keys, steps=5)
    assert [line["step"] for line in outcome.metrics] == [1, 2, 3, 4, 5]
    assert all(line["logprob_gap"] < gap and line["grad_norm"] > 0 for line in outcome.metrics)
    assert {weight.dtype for weight in tiny.weights(outcome.model).values()} == {torch.float32}
