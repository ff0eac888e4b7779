"""Whole GRPO runs on tiny models."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from torch.testing import assert_close

import burnish
from burnish import BurnishError, InputError
from burnish.algorithms.grpo import Grpo
from burnish.config.loading import load_config
from burnish.engine import model_engine
from burnish.objectives.terms import Term
from burnish.sampling.builtin import TreeSampler
from burnish.training.job import Job

from support import tiny
from support.jobs import backward, batch_of, column, loaded, script


@pytest.mark.parametrize("micro_tokens", [1, 40, 10**4])
def test_the_gradient_is_that_of_the_textbook_loss(tmp_path, grpo, llama, micro_tokens):
    job = loaded(grpo, kl=0.3, rollout={"temperature": 0.7, "eos_ids": list(range(3, 60))})
    other = tiny.make_model(tmp_path / "other", seed=1)
    job.run.engines["reference"].model = tiny.load(other)
    batch = batch_of(job)
    loss = backward(job, micro_tokens, batch)["loss"]

    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (llama, other))
    per_token = []
    for group in batch.groups:
        rewards = np.array([sequence.score for sequence in group])
        for sequence, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6), strict=True):
            ids = torch.tensor(sequence.ids).long()
            own, theirs = (
                (network(ids[None]).logits[0, :-1] / 0.7)
                .log_softmax(-1)
                .gather(1, ids[1:, None])[sequence.trained[1:], 0]
                for network in (policy, reference)
            )
            gap = theirs.detach() - own
            per_token.append(-advantage * (own - own.detach()).exp() + 0.3 * (gap.exp() - gap - 1))
    expected = torch.cat(per_token).mean()
    expected.backward()
    assert loss == approx(expected.item(), abs=1e-5)
    assert_close(tiny.gradients(job.policy.model.network), tiny.gradients(policy), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("average", ["token", "sequence", "constant"])
def test_micro_tokens_and_the_path_change_nothing(grpo, average):
    keys = grpo | {"kl": 0.1, "rl.average": average, "rollout.passes": 2, "batch_size": 5, "steps": 6}
    keys |= {"rollout.eos_ids": list(range(3, 40)), "optim.lr": 3e-4}
    expected = burnish.train(keys, forward="plain")
    for micro_tokens in (1, 45, 4096):
        outcome = burnish.train(keys, micro_tokens=micro_tokens, output=f"run-{micro_tokens}")
        for name in ("loss", "grad_norm", "reward", "kl"):
            assert column(outcome, name) == approx(column(expected, name), rel=1e-3, abs=1e-5)
        assert max(column(outcome, "logprob_gap")) < 1e-4
    assert all(line["computed_tokens"] < line["tokens"] / 2 for line in outcome.metrics)


def test_grpo_learns_and_plain_transformers_loads_the_result(grpo, questions):
    def low_ids(completion_ids, **_):
        return [np.mean([token < 60 for token in ids]) for ids in completion_ids]

    outcome = burnish.train(grpo, reward=low_ids, steps=20, eval_data=questions, eval={"every": 8}, optim={"lr": 1e-2})
    assert [line["step"] for line in outcome.evaluations] == [0, 8, 16, 20]
    assert outcome.evaluations[-1]["reward"] > outcome.evaluations[0]["reward"] + 0.4
    assert max(column(outcome, "logprob_gap")) < 1e-3
    assert column(outcome, "reward/low_ids") == column(outcome, "reward")
    assert len(tiny.read_jsonl(outcome.output / "samples.jsonl")) == 20 * 16

    network = transformers.AutoModelForCausalLM.from_pretrained(outcome.model)
    chat = [{"role": "user", "content": "What is 3 + 3?"}]
    prompt = transformers.AutoTokenizer.from_pretrained(outcome.model).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    assert network(**prompt).logits[0, -1].softmax(-1)[:60].sum() > 0.6


@pytest.mark.parametrize("architecture", ["gpt2", "alibi"])
def test_dropout_and_top_p_leave_the_ratio_at_one(grpo, model_of, architecture):
    keys = grpo | {
        "model": model_of(architecture),
        "rollout.top_p": 0.7,
        "rollout.top_k": 20,
        "rollout.temperature": 0.5,
    }
    outcome = burnish.train(keys, rollout={"passes": 2}, rl={"clip": 1e-3}, steps=2)  # GPT-2's dropout is 0.1
    assert max(column(outcome, "logprob_gap")) < 1e-4
    assert column(outcome, "clipped")[0] == 0 < column(outcome, "clipped")[1]


def test_a_stale_sampler_shows_in_the_gap(grpo, llama, monkeypatch):
    frozen = tiny.load(llama)
    monkeypatch.setattr("burnish.sampling.sampler.TreeSampler", lambda *_: TreeSampler(frozen, 999))
    first, second, _ = column(burnish.train(grpo), "logprob_gap")
    assert first < 1e-4 < 1e-2 < second


def test_flat_groups_cost_no_pass_and_change_no_result(grpo, monkeypatch):
    def flat_in_part(completion_ids, answer, **_):  # the second step is wholly flat
        return [sum(ids) % 7 if gold in (0, 2, 11) else 1.0 for ids, gold in zip(completion_ids, answer, strict=True)]

    skipping = burnish.train(grpo, reward=flat_in_part, shuffle=False)
    monkeypatch.setattr(Grpo, "_has_no_gradient", lambda *_: False)
    computing = burnish.train(grpo, reward=flat_in_part, shuffle=False, output="all")
    assert column(skipping, "flat_groups") == [0.5, 1, 0.75]
    assert [skipping.metrics[1][name] for name in ("computed_tokens", "loss", "grad_norm", "logprob_gap")] == [0] * 4
    assert sum(column(skipping, "computed_tokens")) < sum(column(computing, "computed_tokens")) / 2
    assert column(skipping, "grad_norm") == approx(column(computing, "grad_norm"), rel=1e-4)
    assert_close(tiny.weights(skipping.model), tiny.weights(computing.model), atol=5e-5, rtol=0)


@pytest.mark.parametrize(("kl", "loads"), [(0, 1), (0.1, 2)])
def test_a_reference_is_loaded_only_for_kl(grpo, monkeypatch, kl, loads):
    real, calls = model_engine.load_model, []
    monkeypatch.setattr(model_engine, "load_model", lambda *a, **k: calls.append(a) or real(*a, **k))
    outcome = burnish.train(grpo, kl=kl)
    assert len(calls) == loads
    assert not kl or column(outcome, "kl")[0] < 1e-9 < column(outcome, "kl")[1]


def test_a_round_feeds_several_steps(grpo):
    seen = []

    def recording(prompts, **given):
        seen.append(len(set(prompts)))
        return tiny.checksum(**given)

    outcome = burnish.train(grpo, reward=recording, steps=None, epochs=1, rollout={"steps_per_round": 2, "passes": 2})
    assert seen == [8, 4]
    assert column(outcome, "staleness") == [0, 1, 2, 3, 0, 1]
    assert max(column(outcome, "logprob_gap")) < 1e-4


def test_masked_samples_leave_the_divisor_but_stay_in_the_baseline(grpo, monkeypatch):
    script(monkeypatch, [[5, 6, 7, tiny.EOS], [5, 6, 7, 8]])
    keys = grpo | {"steps": 1, "batch_size": 1, "rollout.group_size": 2, "rollout.max_new_tokens": 4, "rl.scale": False}
    keys |= {"reward": lambda **_: [1.0, 0.0], "rl.truncated": "mask"}
    [one] = burnish.train(keys).metrics
    assert (one["loss"], one["completion_tokens"], one["truncated"]) == (approx(-0.5 * 4 / 4), 8, 0.5)
    script(monkeypatch, [[5, 6, 7, 8]])
    [both] = burnish.train(keys, output="both").metrics
    assert (both["grad_norm"], both["completion_tokens"]) == (0, 8)
    assert None not in both.values()


def test_sampled_ids_are_not_tokenised_again(grpo, monkeypatch):
    a, b = tiny.make_tokenizer().convert_tokens_to_ids(["a", "b"])
    script(monkeypatch, [[a, b, tiny.EOS]])
    batch, _, samples = loaded(grpo).batches.next(1)
    sequence = batch.groups[0][0]
    assert samples[0]["completion"] == "ab"
    assert sequence.ids[sequence.trained].tolist() == [a, b, tiny.EOS]


def test_a_count_of_logprobs_that_differs_from_the_ids_is_an_error(grpo, monkeypatch):
    def step(_, requests):
        for request in requests:
            request.sample.ids, request.sample.finished = [5], True

    monkeypatch.setattr(TreeSampler, "step", step)
    with pytest.raises(RuntimeError, match="1 tokens and 0 log-probs"):
        batch_of(loaded(grpo))


def test_a_failed_sample_is_left_out_of_its_group(grpo, monkeypatch):
    script(monkeypatch, [[token, tiny.EOS] for token in (10, 11, 12, 13, 10, 11, 11, 11)])

    def fragile(completion_ids, **_):
        return [{10: 1.0, 12: 0.0, 13: 1.0}[ids[0]] for ids in completion_ids]

    batch = batch_of(loaded(grpo, reward=fragile, batch_size=2, rl={"scale": False}))
    [group] = batch.groups  # the second group has one survivor
    assert [float(s.attached["advantages"][0]) for s in group] == approx([1 - 2 / 3, -2 / 3, 1 - 2 / 3])
    assert (batch.metrics["failed"], batch.metrics["reward"]) == (4, 3 / 8)


def test_a_reward_that_keeps_failing_stops_the_run_with_its_cause_and_a_checkpoint(grpo):
    with pytest.raises(InputError, match="ZeroDivisionError"):
        burnish.train(grpo, reward=lambda **_: 1 / 0, output="never")
    calls = []

    def breaks(**given):
        calls.append(1)
        return tiny.checksum(**given) if len(calls) == 1 else 1 / 0

    with pytest.raises(InputError, match="ZeroDivisionError"):
        burnish.train(grpo, reward=breaks, steps=10)
    assert [line["failed"] for line in tiny.read_jsonl(Path("run/metrics.jsonl"))] == [0]
    assert Path("run/checkpoints/step-1").is_dir()


def poisoned(steps):
    calls = []

    def objective(results):
        calls.append(1)
        logprobs = results[0].logprobs
        if len(calls) in steps:
            logprobs.register_hook(lambda grad: grad * math.nan)
        return {"loss": Term(-logprobs.sum(), "token", 1.0)}

    return objective


def test_a_non_finite_step_leaves_weights_and_optimizer_alone(grpo):
    keys = grpo | {"batch_size": 1, "checkpoint": {"every": 1, "keep": 9}}
    outcome = burnish.train(keys, objective=poisoned({2}))
    assert column(outcome, "skipped") == [0, 1, 0]
    first, second = Path("run/checkpoints/step-1"), Path("run/checkpoints/step-2")
    tiny.assert_identical(first, second)
    tiny.assert_identical(first / "model", second / "model")
    with pytest.raises(BurnishError, match="5 steps in a row were not finite"):
        burnish.train(keys, objective=poisoned(range(2, 99)), steps=20, output="always")


def test_a_coupled_objective_is_exact_when_its_group_exceeds_micro_tokens(grpo):
    def contrast(results):
        totals = torch.stack([result.logprobs.sum() + result.entropy.mean() for result in results])
        return {"loss": Term(-totals.log_softmax(0)[0], "group", 1.0)}

    found = []
    for micro_tokens in (10**4, 30):
        job = loaded(grpo, objective=contrast)
        loss = backward(job, micro_tokens)["loss"]
        found.append((torch.tensor(loss), tiny.gradients(job.policy.model.network)))
    assert_close(*found, atol=1e-5, rtol=1e-4)


def test_the_update_is_clipped_adamw_with_decay_on_matrices_only(grpo, llama):
    settings = {"optim": {"lr": 0.01, "weight_decay": 0.5, "clip": 0.01, "eps": 1e-3}, "steps": 1}
    job = loaded(grpo, **settings)
    backward(job, 10**4)
    gradients = tiny.gradients(job.policy.model.network)
    norm = float(torch.cat([gradient.flatten() for gradient in gradients.values()]).norm())
    outcome = burnish.train(grpo, **settings)
    assert column(outcome, "grad_norm") == [approx(norm, rel=1e-4)]
    for name, before in tiny.weights(Path(llama)).items():
        clipped = gradients[name] * 0.01 / norm
        expected = before * (1 - 0.01 * 0.5 * (before.dim() > 1)) - 0.01 * clipped / (clipped.abs() + 1e-3)
        assert_close(tiny.weights(outcome.model)[name], expected, atol=1e-6, rtol=1e-5)


def test_a_flat_group_still_trains_the_balancing_loss(tmp_path, grpo):
    model = tiny.make_model(tmp_path / "experts", "experts", output_router_logits=True, router_aux_loss_coef=0.5)
    [line] = burnish.train(grpo, model=model, reward=lambda prompts: [1.0] * len(prompts), steps=1).metrics
    assert line["loss"] == line["balance_loss"] > 0.4
    assert line["grad_norm"] > 0


def test_skipped_sequences_are_found_once_for_all_passes_over_a_batch(grpo, monkeypatch):
    job = loaded(grpo, reward=lambda completions, **_: [1.0] * len(completions), rollout={"passes": 2})
    first = backward(job)
    monkeypatch.delattr(Grpo, "_has_no_gradient")
    batch = batch_of(job, 2)
    assert len(batch.skipped) == 16
    assert first["computed_tokens"] == backward(job, batch=batch, step=2)["computed_tokens"] == 0


def test_a_setting_without_effect_is_pointed_out(grpo, capsys):
    Job(load_config(grpo | {"rl.kl_clip": 5, "kl": 0}))
    assert "rl.kl_clip needs kl above 0, so it changes nothing" in capsys.readouterr().err
