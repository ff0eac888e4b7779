"""Rejection sampling is supervised training on each group's best completions."""

import pytest
import torch
import transformers
from pytest import approx

import burnish

from support import tiny
from support.jobs import backward, batch_of, loaded, sequences_of

REWARDS = [*(0, 1, 0, 1), *(0, 0, 0, 0), *(1, 1, 1, 1), *(-3, -1, -2, -5)]


def test_the_gradient_is_that_of_cross_entropy_on_the_best(grpo, llama):
    run = loaded(grpo | {"rl.preset": "rejection_sampling"}, reward=lambda **_: REWARDS)
    batch = batch_of(run)
    assert [[sequence.score for sequence in group] for group in batch.groups] == [[1, 1], [1, 1, 1, 1], [-1]]
    metrics = backward(run, batch=batch)
    network = transformers.AutoModelForCausalLM.from_pretrained(llama)
    loss = -torch.cat([tiny.logprobs_by_hand(network, sequence)[1] for sequence in sequences_of(batch)]).mean()
    loss.backward()
    assert metrics["loss"] == approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(tiny.gradients(run.policy.model.network), tiny.gradients(network), rtol=1e-3, atol=1e-5)


def test_a_step_with_nothing_to_keep_has_no_gradient_and_whitening_is_refused(grpo):
    keys = grpo | {"rl.preset": "rejection_sampling", "reward": lambda prompts: [0] * len(prompts), "steps": 1}
    assert burnish.train(keys).metrics[0]["grad_norm"] == 0
    with pytest.raises(burnish.InputError, match="whiten would make 0"):
        loaded(keys | {"rl.whiten": True})
