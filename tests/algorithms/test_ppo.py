"""Whole PPO runs on tiny models."""

import math
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx
from torch.testing import assert_close

import burnish
from burnish import InputError
from burnish.config.loading import load_config
from burnish.objectives.terms import Term
from burnish.training.job import Job

from support import tiny
from support.interruptions import assert_same_run, interrupt
from support.jobs import backward, batch_of, column, loaded, sequences_of

ENDS = {"rollout.eos_ids": list(range(3, 60))}


@pytest.fixture
def ppo(grpo):
    return grpo | {"method": "ppo", "rollout.group_size": 2, "critic.optim.lr": 1e-3}


@pytest.fixture
def everything(ppo, offline):
    """Each part of PPO that has state."""
    keys = {
        "steps": 4,
        "rollout.passes": 2,
        "rollout.final_temperature": 0.8,
        "critic.head_start": 1,
        "critic.clip": 0.1,
    }
    keys |= {"rl": {"normalize_reward": True, "entropy": 0.01}, "ptx": {"data": offline["data"], "batch_size": 5}}
    return ppo | ENDS | keys | {"safety": {"cost": tiny.share_from(100), "window": 5}}


def score_lm(offline, **keys):
    return str(burnish.train(offline, method="reward", lm_coef=0.1, steps=1, output="reward", **keys).model)


@pytest.mark.parametrize("forward", ["auto", "plain"])
def test_the_gradients_are_those_of_textbook_ppo(tmp_path, ppo, llama, forward):
    shaping = {"normalize_reward": True, "reward_bias": 0.3, "reward_clip": 1.0, "entropy": 0.02}
    job = loaded(ppo | ENDS, kl=0.2, rl=shaping, ppo={"gamma": 0.9, "lam": 0.8}, forward=forward, micro_tokens=30)
    job.run.engines["reference"].model = tiny.load(other := tiny.make_model(tmp_path / "other", seed=1))
    own_critic = job.run.engines["critic"].model
    own_critic.network.score.weight.data.normal_(std=0.1)
    batch = batch_of(job)
    loss = backward(job, 30, batch)["loss"]

    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (llama, other))
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    critic.load_state_dict(own_critic.network.state_dict())
    sequences = sequences_of(batch)
    scores = torch.tensor([sequence.score for sequence in sequences])
    scores = ((scores - scores.mean()) / scores.std() + 0.3).clamp(-1, 1)
    columns = []
    for sequence, score in zip(sequences, scores, strict=True):
        rows, own = tiny.logprobs_by_hand(policy, sequence)
        rewards = -0.2 * (own - tiny.logprobs_by_hand(reference, sequence)[1]).detach()
        rewards[-1] += score
        states = critic.model(torch.tensor(sequence.ids).long()[None]).last_hidden_state[0, :-1]
        values = critic.score(states)[sequence.trained[1:], 0]
        deltas = rewards + 0.9 * torch.cat([values[1:], torch.zeros(1)]).detach() - values.detach()
        raw = torch.stack([sum(0.72**ahead * d for ahead, d in enumerate(deltas[t:])) for t in range(len(own))])
        columns.append((own, raw, values, -(rows.exp() * rows).sum(-1)))
    own, raw, values, entropy = map(torch.cat, zip(*columns, strict=True))
    expected = -((own - own.detach()).exp() * (raw - raw.mean()) / raw.std()).mean() - 0.02 * entropy.mean()
    expected = expected + 0.5 * (values - (raw + values).detach()).square().mean()
    expected.backward()
    assert loss == approx(expected.item(), abs=1e-5)
    for ours, theirs in ((job.policy.model, policy), (own_critic, critic)):
        assert_close(tiny.gradients(ours.network), tiny.gradients(theirs), atol=1e-5, rtol=1e-4)


def test_the_reward_lands_on_the_last_token(ppo):
    keys = {"reward": lambda completions, **_: [1.0] * len(completions), "kl": 0, "rl.whiten": False, "ppo.lam": 0.5}
    groups = batch_of(loaded(ppo | ENDS | keys, critic={"model": "head"})).groups
    found = [sequence.attached["advantages"].tolist() for group in groups for sequence in group]
    assert len(set(map(len, found))) > 1
    assert all(own == [1 / 32, 1 / 16, 0.125, 0.25, 0.5, 1][-len(own) :] for own in found)


@pytest.mark.parametrize("critic", ["policy", "head"])
def test_micro_tokens_and_the_plain_path_change_nothing(everything, critic):
    changes = [{"micro_tokens": 10**4}, {"micro_tokens": 1}, {"forward": "plain"}]
    first, *rest = (burnish.train(everything, **c, critic={"model": critic}, output=str(c)) for c in changes)
    for outcome in rest:
        for name in ("loss", "grad_norm", "critic_grad_norm", "ptx_loss", "cost_value_loss", "multiplier"):
            expected, actual = ([line.get(name, 0) for line in own.metrics] for own in (first, outcome))
            assert actual == approx(expected, rel=2e-4, abs=1e-5), name


@pytest.mark.parametrize("lora", [None, {"rank": 2, "dropout": 0.1}])
@pytest.mark.parametrize("critic", ["policy", "head"])
def test_resume_is_exact(everything, critic, lora):
    keys = everything | {"critic.model": critic, "lora": lora}
    unbroken = burnish.train(keys, output="unbroken")
    for step in (1, 2):
        interrupt(keys, step)
    burnish.train(keys)
    assert_same_run("unbroken", "run")
    assert len(set(column(unbroken, "multiplier"))) == 2
    assert all(column(unbroken, "critic_grad_norm"))
    for name in ("critic", "cost_critic") if critic == "policy" else ():
        tiny.assert_identical(Path("unbroken/checkpoints/step-4", name), Path("run/checkpoints/step-4", name))


@pytest.mark.parametrize("critic", ["policy", "head"])
def test_during_its_head_start_only_the_critic_learns(ppo, llama, critic):
    own = {"model": critic, "head_start": 3, "optim": {"lr": 4e-3, "schedule": "linear", "min_lr": 1e-3}}
    early = burnish.train(ppo, critic=own, optim={"weight_decay": 0.1})
    tiny.assert_identical(early.model, Path(llama))
    assert column(early, "critic_lr") == approx([4e-3, 3e-3, 2e-3])
    assert column(early, "grad_norm") == [0, 0, 0]
    assert early.metrics[2]["value"] > early.metrics[0]["value"] + 0.01
    later = burnish.train(ppo, critic=own, optim={"warmup": 2}, steps=6, output="later")
    assert column(later, "lr") == approx([0, 0, 0, 0, 5e-4, 1e-3])


def test_the_value_heads_loss_reaches_the_policy_by_its_weight(ppo):
    def gradient(weight):
        job = loaded(ppo, critic={"model": "head", "weight": weight}, rl={"whiten": False})
        job.policy.model.value_head.weight.data += 0.05
        backward(job, 100)
        return job.policy.model.network.model.norm.weight.grad

    one, two, four = map(gradient, (1, 2, 4))
    assert (two - one).norm() > 1e-3
    assert_close(four - two, 2 * (two - one), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_critic_starts_from_the_reward_model_and_is_saved_with_its_head(ppo, offline, cli, lora):
    path = score_lm(offline, lora=lora and {"rank": 3})
    outcome = burnish.train(ppo, reward=f"model:{path}", lora=lora, critic={"optim": {"lr": 0}}, bspo={}, steps=1)
    assert 0 <= outcome.metrics[0]["unsupported"] < 1
    rows = tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": "Is 3 big?", "completion": "no"}])
    start, saved = (cli("score", f"model:{own}", rows) for own in (path, "run/checkpoints/step-1/critic"))
    assert float(saved.out[11:-2]) == approx(float(start.out[11:-2]), abs=1e-6)


def test_a_models_dropout_leaves_the_first_ratio_at_one(ppo, model_of):
    outcome = burnish.train(ppo, model=model_of("gpt2"), rl={"clip": 1e-4}, rollout={"passes": 2}, steps=2)
    assert [share > 0 for share in column(outcome, "clipped")] == [False, True]


@pytest.mark.parametrize(("key", "message"), [("critic.model", "critic.model: "), ("bspo.model", "bspo: ")])
def test_another_vocabulary_is_refused_before_loading(tmp_path, ppo, cli, key, message):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["extra"])
    model = tiny.make_model(tmp_path / "wider", tokenizer=tokenizer, vocab_size=261)
    done = cli("check", ppo | {"model": model, key: ppo["model"]})
    assert done.code == 2
    assert message in done.err and "the vocabularies differ" in done.err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"critic.model": "reward"}, "no reward is a decoder"),
        ({"bspo": {}}, "needs a language head"),
        ({"bspo": {}, "ppo.lam": 1}, "bspo would do nothing"),
        ({"rl.baseline": "batch"}, "is for method grpo"),
        ({"rl.refill": 1, "rollout.group_size": 1}, "group_size above 1"),
        ({"critic": {"model": "head", "recompute": True}}, "use the key recompute"),
        ({"safety": {"threshold": 1}}, "'safety.cost' is missing"),
    ],
)
def test_settings_that_cannot_work_are_refused(ppo, keys, message):
    with pytest.raises(InputError, match=message):
        burnish.train(ppo | keys)


@pytest.fixture
def toy(ppo):
    keys = {"reward": tiny.share_from(130), "steps": 25, "batch_size": 1, "kl": 0, "log.samples": False}
    keys |= {"data": [{"prompt": "go"}], "rollout": {"group_size": 48, "max_new_tokens": 4, "min_new_tokens": 4}}
    return ppo | keys | {"optim.lr": 1e-2, "critic.optim.lr": 1e-2}


@pytest.mark.parametrize("critic", ["policy", "head"])
def test_ppo_learns_a_toy_task(toy, critic):
    rewards = column(burnish.train(toy, critic={"model": critic}), "reward")
    assert rewards[0] < 0.65 and min(rewards[-3:]) > 0.85


def test_the_multiplier_holds_the_cost_under_a_threshold_that_plain_ppo_exceeds(toy):
    cost = tiny.share_from(160)
    plain = burnish.train(toy, reward=[toy["reward"], {"source": cost, "weight": 0, "name": "cost"}], output="plain")
    safe = burnish.train(toy, safety={"cost": cost, "threshold": 0.25, "lr": 0.5, "window": 48})
    assert tiny.mean_of(safe.metrics[-5:], "cost") < 0.25 < 0.5 < tiny.mean_of(plain.metrics[-5:], "reward/cost")
    assert max(column(safe, "multiplier")) > 1.2


def test_bspo_samples_fewer_unsupported_tokens_than_plain_ppo(tmp_path, toy, model_of):
    behaviour = transformers.AutoModelForCausalLM.from_pretrained(model_of("biased"))
    behaviour.lm_head.weight.data.zero_()
    behaviour.lm_head.bias.data = torch.where(torch.arange(tiny.VOCABULARY) >= 170, math.log(1e-3), 0.0)
    behaviour.save_pretrained(path := tiny.make_model(tmp_path / "behaviour", "biased"))
    toy |= {"reward": [toy["reward"], {"source": tiny.share_from(170), "weight": 0, "name": "rare"}], "steps": 40}
    plain, guarded = burnish.train(toy, output="plain"), burnish.train(toy, bspo={"model": path})
    assert column(guarded, "unsupported") == approx(column(guarded, "reward/rare"))
    assert tiny.mean_of(guarded.metrics[-5:], "unsupported") < tiny.mean_of(plain.metrics[-5:], "reward/rare") - 0.2


def test_the_cost_critic_starts_from_the_cost_model_and_bspo_needs_a_trained_language_head(ppo, offline, llama):
    cost = str(burnish.train(offline, method="reward", reward_model={"kind": "cost"}, steps=1, output="cost").model)
    job = loaded(ppo, critic={"model": llama}, safety={"cost": f"model:{cost}"})
    assert [critic.info.path for critic in job.algorithm.critics.values()] == [llama, cost]
    metrics = batch_of(job).metrics
    assert metrics["cost/model"] == metrics["cost"]
    with pytest.raises(InputError, match="without its language head"):
        burnish.train(ppo, bspo={"model": cost})


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"method": "grpo", "kl": 0.1, "rl.entropy": 0.01}, ["kl", "entropy", "logprob_gap"]),
        ({"method": "ppo", "critic.model": "head"}, ["value_loss", "value"]),
    ],
)
def test_an_objectives_terms_count_beside_added_ones_of_the_same_name(grpo, keys, names):
    def first_step(prefix):
        def objective(results):
            return {prefix + name: Term(-sum(r.logprobs.sum() for r in results), "token", 2.0) for name in names}

        return burnish.train(grpo | keys, objective=objective, steps=1, save=False, output=prefix + "run").metrics[0]

    same, apart = first_step(""), first_step("my_")
    assert (same["loss"], same["grad_norm"]) == approx((apart["loss"], apart["grad_norm"]))
    for name in names:
        assert (same[name], same[f"objective/{name}"]) == approx((apart[name], apart[f"my_{name}"]))


@pytest.mark.parametrize("critic", ["head", "policy"])
def test_an_objective_that_returns_a_bare_tensor_is_refused(ppo, critic):
    with pytest.raises(InputError, match="objective: return a dict"):
        burnish.train(ppo, critic={"model": critic}, objective=lambda results: results[0].logprobs.sum())


@pytest.mark.parametrize(
    ("keys", "first"),
    [
        ({}, 5),
        ({"start_step": 3}, 2),
        ({"rl.statistics": "round", "rollout.steps_per_round": 2}, 5),
        ({"rl.statistics": "round", "rollout.steps_per_round": 2, "start_step": 2}, 3),
    ],
)
def test_the_multiplier_first_moves_after_the_head_start_and_the_delay(ppo, keys, first):
    safety = {"cost": lambda completions, **_: [1.0] * len(completions), "delay": 2}
    job = loaded(ppo | keys, steps=6, safety=safety, critic={"head_start": 2, "model": "head"})
    moved = [batch_of(job, step).metrics["multiplier"] > 1 for step in range(1, 7)]
    assert moved.index(True) + 1 == first


def test_the_memory_plan_has_bspos_score_lm_even_when_producers_run_the_reward(ppo, offline):
    keys = ppo | {"reward": f"model:{score_lm(offline)}", "bspo": {}, "critic.model": "head"}
    here, apart = (Job(load_config(keys | {"rollout.workers": count})).plan.memory.others for count in (0, 1))
    assert here > 0 and apart == approx(here, rel=0.01)
