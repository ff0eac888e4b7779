"""GRPO's variants and the pretraining mix, as settings of one job."""

from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx
from torch.testing import assert_close

import burnish
from burnish import InputError
from burnish.config.loading import load_config
from burnish.config.online import PRESETS

from support import tiny
from support.interruptions import assert_same_run, interrupt
from support.jobs import backward, batch_of, column, loaded, sequences_of

ENDS = {"rollout.eos_ids": list(range(3, 60))}


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_learns_a_toy_task(grpo, preset):
    keys = {"reward": tiny.share_from(130), "data": [{"prompt": "go"}, {"prompt": "run"}], "batch_size": 2}
    keys |= {"steps": 30, "optim.lr": 1e-2, "rollout": {"group_size": 24, "max_new_tokens": 4, "min_new_tokens": 4}}
    rewards = column(burnish.train(grpo | keys, rl={"preset": preset}), "reward")
    assert rewards[0] < 0.65 and min(rewards[-3:]) > 0.85


@pytest.mark.parametrize("preset", PRESETS)
def test_under_each_preset_micro_tokens_changes_nothing_and_resume_is_exact(grpo, preset):
    keys = grpo | ENDS | {"rl.preset": preset, "kl": 0.1, "rollout.passes": 2, "steps": 4}
    whole, split = (burnish.train(keys, micro_tokens=size, output=str(size)) for size in (999, 1))
    assert column(split, "grad_norm") == approx(column(whole, "grad_norm"), rel=2e-4)
    interrupt(keys | {"micro_tokens": 999}, 1)
    burnish.train("run/config.yaml")
    assert_same_run("999", "run")


def test_a_key_of_ones_own_beats_the_preset_and_the_run_says_so(grpo, cli):
    config = load_config(grpo, ["rl.preset=gspo", "rl.clip=0.1"])
    assert (config.rl.ratio, config.rl.clip, config.rl.clip_high) == ("sequence", 0.1, 4e-4)
    assert load_config(grpo).rl.ratio == "token"
    assert "rl.clip replace" in cli("check", grpo, "rl.preset=gspo", "rl.clip=0.1").err


def test_reinforce_plus_plus_whitens_the_reward_less_the_kl_to_go(tmp_path, grpo, llama):
    job = loaded(grpo | ENDS, kl=0.3, rl={"preset": "reinforce++"}, rollout={"group_size": 1})
    job.run.engines["reference"].model = tiny.load(other := tiny.make_model(tmp_path / "other", seed=1))
    batch, raw, divergences = batch_of(job), [], []
    for sequence in sequences_of(batch):
        networks = map(transformers.AutoModelForCausalLM.from_pretrained, (llama, other))
        own, theirs = (tiny.logprobs_by_hand(network, sequence)[1].detach() for network in networks)
        raw += [sequence.score - 0.3 * (own - theirs)[t:].sum() for t in range(len(own))]
        divergences.append(float((own - theirs).sum()))
    raw = torch.stack(raw)
    found = torch.cat([sequence.attached["advantages"] for sequence in sequences_of(batch)])
    assert_close(found, (raw - raw.mean()) / raw.std(), atol=1e-4, rtol=0)
    assert batch.metrics["answer_kl"] == approx(sum(divergences) / 4, abs=1e-4)
    assert "kl" not in backward(job, 99, batch)


def test_the_length_penalty_shapes_the_advantage_and_not_the_logged_reward(grpo):
    batch = batch_of(loaded(grpo | ENDS, rl={"baseline": "none", "length_penalty": 2.0, "length_buffer": 4}))
    sequences = sequences_of(batch)
    expected = [s.score - 2 * max(0, s.num_trained - 2) / 4 for s in sequences]
    assert [float(s.attached["advantages"][0]) for s in sequences] == approx(expected, abs=1e-6)
    assert batch.metrics["reward"] == approx(sum(s.score for s in sequences) / 16)


def odd_rows_are_flat(completion_ids, answer, **_):
    return [0.0 if gold % 4 else reward for gold, reward in zip(answer, tiny.checksum(completion_ids), strict=True)]


def test_refilling_replaces_flat_groups_with_the_next_prompts(grpo):
    rows = [{"question": f"Q{n}", "answer": n} for n in range(64)]
    keys = grpo | {"data": rows, "reward": odd_rows_are_flat, "shuffle": False}
    outcome = burnish.train(keys, rl={"refill": 9}, output="unbroken")
    assert [(m["sampled_groups"], m["kept_groups"], m["flat_groups"]) for m in outcome.metrics] == [(16, 4, 0.75)] * 3
    assert [line["answer"] for line in tiny.read_jsonl(Path("unbroken/samples.jsonl"))][::4] == list(range(48))
    interrupt(keys | {"rl.refill": 9}, 1)
    burnish.train(keys, rl={"refill": 9})
    assert_same_run("unbroken", "run")
    assert column(burnish.train(keys, rl={"refill": 1}, output="bounded"), "kept_groups") == [2, 2, 2]


def test_the_trainer_follows_the_temperature_of_each_round(grpo):
    rollout = {"temperature": 1.5, "final_temperature": 0.5, "temperature_steps": 4, "passes": 2}
    outcome = burnish.train(grpo, rollout=rollout, steps=7)
    assert column(outcome, "temperature") == approx([1.5, 1.5, 1.0, 1.0, 0.5, 0.5, 0.5])
    assert max(column(outcome, "logprob_gap")) < 1e-4


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_ptx_adds_the_weighted_sft_loss_at_temperature_one(grpo, offline, method):
    sft = burnish.train(offline, method="sft", optim={"lr": 0}, output="sft")
    flat = {"reward": lambda completions, **_: [0.0] * len(completions), "kl": 0, "critic": {"model": "head"}}
    keys = grpo | flat | {"method": method, "optim.lr": 0, "rollout.temperature": 0.5}
    mixed = burnish.train(
        keys | ({} if method == "ppo" else {"critic": {}}), ptx={"data": offline["data"], "weight": 3}
    )
    assert column(mixed, "ptx_loss") == approx(column(sft, "loss"))
    assert column(mixed, "grad_norm") == approx([3 * norm for norm in column(sft, "grad_norm")], rel=1e-4)


def test_ptx_takes_a_text_file_and_a_resume_notices_a_change(grpo):
    Path("book.txt").write_text("Once upon a time. " * 30)
    keys = grpo | {"ptx.data": "book.txt", "max_length": 64}
    assert column(burnish.train(keys), "ptx_loss")[0] > 4
    Path("book.txt").write_text("Another story. " * 30)
    with pytest.raises(InputError, match="differ"):
        burnish.train(keys, steps=4)


def test_a_reward_of_weight_zero_is_logged_and_changes_nothing(grpo, capsys):
    def gold(completion_ids, **_):
        return [1 / (ids[0] % 3) for ids in completion_ids]

    burnish.train(grpo, output="alone")
    watched = burnish.train(grpo, reward=[grpo["reward"], {"source": gold, "weight": 0}])
    tiny.assert_identical(Path("alone/model"), watched.model)
    assert all(0.5 <= mean <= 1 for mean in column(watched, "reward/gold"))
    assert "the logged reward gold failed" in capsys.readouterr().err
