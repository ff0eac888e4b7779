"""Memory that runs out in a pass is met by smaller micro-batches, and changes no result."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import burnish
from burnish import BurnishError
from burnish.model.forward import Model
from burnish.parallel import gradients
from burnish.parallel.launcher import launch

from support.layouts import PRELOAD, assert_same_curve


@contextmanager
def running_out(fails):
    """Where `fails(tokens)`. With gradients it is at the end of the backward pass, after the layers added theirs."""
    real, failures = Model.hidden_states, []

    def fail(*_):
        failures.append(torch.is_grad_enabled())
        raise torch.OutOfMemoryError("CUDA out of memory")

    def hidden_states(model, ids, *arguments, **keywords):
        def watch(_, __, output):
            if fails(len(ids)):
                output.register_hook(fail) if output.requires_grad else fail()

        with model.network.get_input_embeddings().register_forward_hook(watch):
            return real(model, ids, *arguments, **keywords)

    with patch.object(Model, "hidden_states", hidden_states):
        yield failures


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_smaller_micro_batches_give_the_same_run(offline, capsys, method):
    keys = offline | {"method": method, "eval_data": offline["data"], "optim.eps": 1e-5, "steps": 2}
    with running_out(lambda tokens: tokens > 60) as failures:
        outcome = burnish.train(keys)
    assert 0 < len(failures) == capsys.readouterr().err.count("Memory ran out, so") < 9
    assert_same_curve(outcome, burnish.train(keys, output="roomy"))


def with_long_ptx(grpo):
    """Only the second pass of a step has a micro-batch of over 250 tokens."""
    texts = [{"text": f"{number} " * 50} for number in range(4)]
    return grpo | {"ptx": {"data": texts, "batch_size": 4}, "batch_size": 2, "optim.eps": 1e-5, "steps": 2}


def test_a_steps_earlier_pass_counts_once(grpo):
    with running_out(lambda tokens: tokens > 250) as failures:
        outcome = burnish.train(with_long_ptx(grpo))
    assert failures
    assert_same_curve(outcome, burnish.train(with_long_ptx(grpo), output="roomy"))


def test_one_sequence_that_does_not_fit_ends_the_run_with_advice(offline):
    with running_out(lambda _: torch.is_grad_enabled()), pytest.raises(BurnishError, match="recompute=true"):
        burnish.train(offline, method="sft")


def fail_on_one_rank(keys):
    """Also returns how many buckets' sums began inside a backward pass."""
    early, real = [], gradients.Gradients._start_sum

    def start_sum(self, bucket):
        early.append(torch._C._current_graph_task_id() >= 0)
        real(self, bucket)

    with (
        patch.object(gradients, "_BUCKET_NUMBERS", 1000),
        patch.object(gradients.Gradients, "_start_sum", start_sum),
        running_out(lambda tokens: tokens > 150 and dist.get_rank() == 1) as failures,
    ):
        outcome = burnish.train(keys, parallel={"data": 2, "shard": "optimizer"})
    dist.all_gather_object(by_rank := [None, None], len(failures))
    return outcome, by_rank, sum(early) / len(early)


def test_ranks_start_again_together_while_buckets_are_summed_during_the_backward_pass(grpo):
    outcome, failures, share_early = launch(partial(fail_on_one_rank, with_long_ptx(grpo)), 2, "cpu", 120, PRELOAD)
    assert failures[0] == 0 < failures[1] and share_early > 0.7
    assert_same_curve(outcome, burnish.train(with_long_ptx(grpo), output="alone"))
