"""A figure of an RL run is true or absent."""

import json
import random
from itertools import count
from pathlib import Path

import pytest
from pytest import approx

import burnish
from burnish import InputError
from burnish.config.loading import load_config
from burnish.config.rewards import RewardPart
from burnish.observe.trace import Trace
from burnish.rewards.base import Completion
from burnish.rewards.figures import score_metrics
from burnish.rewards.mixture import Reward
from burnish.training.job import Job
from burnish.training.loaded import LoadedJob

from support import tiny
from support.jobs import column, loaded, script

ROWS = [{"prompt": f"What is {n} + 0?", "answer": 7} for n in range(2)]


@pytest.fixture
def say(monkeypatch):
    """Makes the sampler give these texts, in turn."""

    def make(*texts, tokenizer=None):
        encode = (tokenizer or tiny.make_tokenizer()).encode
        script(monkeypatch, [[*encode(text, add_special_tokens=False), tiny.EOS] for text in texts])

    return make


@pytest.fixture
def evaluate(grpo):
    keys = grpo | {"data": ROWS, "eval.samples": 4, "rollout.max_new_tokens": 40}

    def run(**changes):
        with Job(load_config(keys | changes, training=False), training=False) as job:
            return LoadedJob(job, Trace()).batches.evaluate(0).metrics

    return run


def tidy(completions, **_):
    return [1.0] * len(completions)


def seven(completions, **_):
    return [float(text == "7") for text in completions]


@pytest.mark.parametrize(
    "reward",
    [
        [tidy, "number"],
        [{"source": "number", "weight": 0.1}],
        [tidy, {"source": "number", "weight": 0}],
        [tidy, {"source": seven, "correctness": True}],
        [seven],
    ],
)
def test_pass_at_k_counts_correct_answers_whatever_else_is_rewarded(evaluate, say, reward):
    say("7", "1", "2", "3", "1", "2", "3", "4")
    metrics = evaluate(reward=reward)
    assert [metrics[f"pass@{k}"] for k in (1, 2, 4)] == approx([1 / 8, 1 / 4, 1 / 2])


def test_pass_at_k_is_absent_where_nothing_says_what_is_correct(evaluate, say, capsys):
    say("7", "1")
    for reward in ([tidy, seven], lambda completions: [1.5] * len(completions)):
        assert not any(name.startswith("pass@") for name in evaluate(reward=reward))
        assert "reward.correctness=true" in capsys.readouterr().err
    assert evaluate(reward=[tidy, seven], eval={"passing": 2})["pass@1"] == 0.5


def test_reward_and_cost_models_cannot_change_places(grpo, offline, evaluate):
    reward, cost = (
        f"model:{burnish.train(offline, method='reward', reward_model={'kind': kind}, steps=1, output=kind).model}"
        for kind in ("reward", "cost")
    )
    for keys, message in [
        ({"reward": cost}, r"^reward: .* is a cost model"),
        ({"method": "ppo", "reward": cost, "safety.cost": reward}, r"^safety.cost: .* is a reward model"),
    ]:
        with pytest.raises(InputError, match=message):
            Job(load_config(grpo | keys))
    metrics = evaluate(reward=[reward, {"source": cost, "weight": -1, "name": "harm"}], rollout={"max_new_tokens": 2})
    assert metrics["reward"] == approx(metrics["reward/model"] - metrics["reward/harm"]) and "pass@1" not in metrics


def only_right_ones(completions, **_):
    return [{"7": 1.0}[text] for text in completions]


def test_a_failed_sample_does_not_pass(evaluate, say):
    say("7", *"1111111")
    metrics = evaluate(reward=only_right_ones)
    assert [metrics[name] for name in ("reward", "reward/only_right_ones", "pass@1", "failed")] == [1 / 8] * 3 + [7]
    assert metrics["pass@4"] == 0.5


def test_failing_on_the_better_samples_never_improves_a_figure():
    draws = random.Random(0)
    for _ in range(50):
        values = [draws.uniform(-3, 3) + draws.choice([-5, 0, 5]) for _ in range(8)]
        failing = {index for index, value in enumerate(values) if value > min(values) and draws.random() < 0.5}

        def metrics(failing, values=values):
            def gain(completions):
                return [1 / 0 if int(text) in failing else values[int(text)] for text in completions]

            harm = RewardPart(source=lambda completions: [-value for value in gain(completions)], name="harm")
            reward = Reward([RewardPart(source=gain), harm.model_copy(update={"weight": -1.0})], cost=[harm])
            return score_metrics(reward.score([Completion("q", str(index), [], {}) for index in range(8)]))

        whole, partial = metrics(set()), metrics(failing)
        assert all(partial[name] <= whole[name] for name in ("reward", "reward/gain"))
        assert all(partial[name] >= whole[name] for name in ("cost", "cost/harm", "reward/harm", "unsafe"))


def test_a_run_stops_when_most_samples_keep_failing(grpo, say):
    say("7", "7", *"111111")
    with pytest.raises(InputError, match=r"(?s)failed for 12 of 16 samples.*KeyError.*return a low score") as stop:
        burnish.train(grpo, reward=only_right_ones)
    assert stop.value.exit_code == 2 and not list(Path("run").glob("checkpoints/*"))


def test_a_step_whose_samples_all_failed_is_sampled_again_from_the_same_prompts(grpo):
    batches = count(1)

    def away_for_a_while(completion_ids, **_):
        if len(completion_ids) == 1 or next(batches) in (2, 3):
            raise ConnectionError
        return tiny.checksum(completion_ids)

    outcome, steady = burnish.train(grpo, reward=away_for_a_while), burnish.train(grpo, output="steady")
    assert (column(outcome, "failed"), [line.get("resampled") for line in outcome.metrics]) == (
        [0] * 3,
        [None, 32, None],
    )
    ours, theirs = (
        [own["prompt"] for own in tiny.read_jsonl(run.output / "samples.jsonl")] for run in (outcome, steady)
    )
    assert ours == theirs and min(column(outcome, "grad_norm")) > 0


def test_prompts_that_no_reward_applies_to_make_no_step(grpo):
    def from_four_on(completion_ids, answer):
        return [value if gold >= 4 else None for value, gold in zip(tiny.checksum(completion_ids), answer, strict=True)]

    _, metrics, samples = loaded(grpo, reward=from_four_on, batch_size=1, shuffle=False).batches.next(1)
    assert (metrics["resampled"], metrics["failed"], samples[0]["answer"]) == (8, 0, 4)


@pytest.mark.parametrize(("buffer", "penalties"), [(None, [0, 0.5, 1]), (4, [0.5, 0.75, 1]), (100, [0.8, 0.9, 1])])
def test_the_overlong_penalty_ends_at_the_limit_that_max_length_leaves(grpo, monkeypatch, buffer, penalties):
    script(monkeypatch, [[5] * 7 + [tiny.EOS], [5] * 8 + [tiny.EOS], [5] * 10])
    rl = {"preset": "dapo", "refill": 0, "baseline": "none", "length_buffer": buffer}
    keys = grpo | {"data": [{"prompt": "hello"}], "batch_size": 1, "rollout.group_size": 3}
    job = loaded(keys | {"rollout.max_new_tokens": 256}, reward=tidy, rl=rl, max_length=11 + 10)
    batch, _, samples = job.batches.next(1)
    assert [sample["truncated"] for sample in samples] == [False, False, True]
    assert [1 - float(own.attached["advantages"][0]) for own in batch.groups[0]] == approx(penalties)


@pytest.mark.parametrize(
    ("method", "name", "more"), [("grpo", "kl", {}), ("ppo", "answer_kl", {}), ("grpo", "kl", {"lora": {"rank": 2}})]
)
def test_the_kl_is_0_at_the_first_step_in_bf16(grpo, method, name, more):
    first, second = column(burnish.train(grpo | more, method=method, precision="bf16", kl=0.1, steps=2), name)
    assert first == 0 != second


def test_rewards_see_tags_that_are_special_tokens(tmp_path, evaluate, say):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<answer>", "</answer>"], special_tokens=True)
    model, seen = tiny.make_model(tmp_path / "tagged", tokenizer=tokenizer, vocab_size=len(tokenizer)), set()
    say(reply := "<think>Count on.</think><answer>7</answer>", f"<pad>{reply}", tokenizer=tokenizer)
    metrics = evaluate(model=model, reward=["think_answer", lambda completions: seen.update(completions) or [0] * 8])
    assert (metrics["reward"], metrics["no_answer"], seen) == (1, 0, {reply})


def test_a_check_that_runs_out_of_time_scores_0_and_is_counted(evaluate, say):
    say("\\boxed{9^{9^{9^{9}}}}", *["\\boxed{7}"] * 7)
    metrics = evaluate(reward={"source": "boxed", "timeout": 1})
    assert (metrics["reward"], metrics["timed_out"], metrics["failed"]) == (7 / 8, 1 / 8, 0)


def test_samples_keep_chinese_readable(grpo):
    rows = [{"prompt": "一加一\N{LINE SEPARATOR}等于几", "answer": "二"}]
    lines = (burnish.train(grpo, data=rows, steps=1, batch_size=1).output / "samples.jsonl").read_text().splitlines()
    assert "一加一" in lines[0] and [json.loads(line)["prompt"] for line in lines] == [rows[0]["prompt"]] * 4
