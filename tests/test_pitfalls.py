"""Faults that post-training code tends to have silently, each on the smallest input that would show it."""

import math
import os
import pickle
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import transformers
from pytest import approx
from safetensors.torch import load_file, save_file
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import burnish
from burnish import InputError
from burnish.config.loading import load_config
from burnish.config.parts import Runtime
from burnish.config.rewards import RewardPart
from burnish.data.conversation import Conversation
from burnish.data.groups import TokenSequence
from burnish.engine.passes import run_pass
from burnish.model.forward import Model
from burnish.objectives.advantages import advantages
from burnish.objectives.supervised import cross_entropy
from burnish.objectives.terms import Outputs
from burnish.parallel.launcher import launch
from burnish.parallel.reports import Report
from burnish.rewards.base import Completion
from burnish.rewards.mixture import Reward
from burnish.sampling import vllm_process
from burnish.sampling.builtin import TreeSampler
from burnish.sampling.sampler import Sampler
from burnish.training.export import export
from burnish.training.job import Job
from burnish.training.loaded import LoadedJob
from burnish.training.run_folder import RunFolder
from burnish.training.trainer import Trainer, train

from support import tiny
from support.interruptions import assert_same_run, interrupt
from support.jobs import VARIANTS, backward, batch_of, column, loaded, script, sequences_of
from support.layouts import PRELOAD
from support.scoring import answers, reward_of, totals

FLOAT32 = {"device": "cpu", "precision": "fp32"}


def trained(keys):
    """The job, with its models as training left them in memory."""
    watched = mock.patch.object(Trainer, "fit", autospec=True, side_effect=Trainer.fit)
    with Job(load_config(keys)) as job, (folder := RunFolder(job.config.output)).locked(), watched as fit:
        train(job, folder)
    [trainer] = fit.call_args.args
    trainer.loaded.job = job
    return trainer.loaded


def scores_from(path, *replies):
    with closing(Reward([RewardPart(source=f"model:{path}")], Runtime(**FLOAT32))) as reward:
        return totals(reward, [Completion("hi", reply, [], {}) for reply in replies])


def within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


# Data


@pytest.mark.parametrize("forward", ["auto", "plain"])
def test_a_batch_whose_pad_id_is_eos_trains_on_each_real_eos_and_nothing_else(tmp_path, offline, forward):
    path = tiny.make_model(tmp_path / "model", pad_token_id=tiny.EOS, tokenizer=tiny.make_tokenizer(pad="</s>"))
    rows = [{"input_ids": [5, 6, 2]}, {"input_ids": [5, 6, 7, 8, 2]}]
    job = loaded(offline, method="sft", model=path, data=rows, forward=forward)
    tally = run_pass(job.policy.model, batch_of(job).groups, job.algorithm.loss, 99)
    ids, labels = (torch.tensor([[5, 6, 2, filler, filler], [5, 6, 7, 8, 2]]) for filler in (2, -100))
    network = transformers.AutoModelForCausalLM.from_pretrained(path)
    expected = network(ids, attention_mask=labels >= 0, labels=labels).loss.item()
    assert (tally.counts["token"], tally.metrics()["loss"]) == (2 + 4, approx(expected, abs=1e-5))


@pytest.mark.parametrize("has_bos", [True, False])
def test_training_sampling_and_scoring_start_from_the_same_ids(tmp_path, offline, grpo, monkeypatch, has_bos):
    tokenizer = tiny.make_tokenizer(adds_bos=has_bos)
    expected = [tiny.BOS] * has_bos + tokenizer("u:hi</s>a:", add_special_tokens=False)["input_ids"]
    row = {"prompt": "hi", "completion": "x", "chosen": "x", "rejected": "y"}
    keys = {"model": tiny.make_model(tmp_path / "model", tokenizer=tokenizer), "data": [row], "steps": 1}
    runs = [offline | {"method": "sft"}, offline | {"method": "dpo"}, grpo]
    found = [sequences_of(batch_of(loaded(own | keys)))[0] for own in runs]
    judge, real = burnish.train(offline | keys, method="reward").model, Model.infer
    with monkeypatch.context() as patch:
        patch.setattr(Model, "infer", lambda own, given, *rest: found.append(given[0]) or real(own, given, *rest))
        scores_from(judge, "x")
    assert [sequence.ids[~sequence.trained].tolist() for sequence in found] == [expected] * 4


@pytest.mark.parametrize("method", ["reward", "rrhf", "stable_alignment"])
def test_every_ranking_method_cuts_answers_and_not_their_prompt(offline, method):
    prompt = "q" * 14  # 20 tokens
    rows = [{"prompt": prompt, "chosen": "x", "rejected": "y" * 29}]
    rows += [{"prompt": prompt, "chosen": "y" * 20 + "1", "rejected": "y" * 20 + "2"}]
    job = Job(load_config(offline | {"method": method, "data": rows, "max_length": 32, "overlong": "cut"}))
    [(chosen, rejected)] = job.data
    assert (len(chosen.ids), len(rejected.ids)) == (22, 32)
    for side in (chosen, rejected):
        assert job.template.decode(side.ids[:20], special=True) == f"<s>u:{prompt}</s>a:"
    assert job.data.dropped == {"completions that are identical within max_length=32": 1}


# Losses


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_step_with_every_answer_masked_and_a_kl_term_changes_nothing(grpo, llama, monkeypatch, method):
    script(monkeypatch, [[5, 6, 7, 8]])
    real, lines = Trainer.train_step, []  # the log would write a NaN as null
    monkeypatch.setattr(Trainer, "train_step", lambda loop: lines.append(real(loop)) or lines[-1])
    keys = {"method": method, "steps": 1, "batch_size": 1, "kl": 0.1, "rl.truncated": "mask"}
    outcome = burnish.train(grpo | keys, rollout={"group_size": 2, "max_new_tokens": 4})
    [line] = lines
    assert all(value is None or math.isfinite(value) for value in line.values())
    assert (line["grad_norm"], line.get("critic_grad_norm", 0), line["skipped"]) == (0, 0, 0)
    assert (line["completion_length"], line["completion_tokens"], line["truncated"]) == (4, 8, 1)
    tiny.assert_identical(outcome.model, Path(llama))


def test_grpos_reference_stays_the_starting_adapter_through_ten_updates_and_a_resume(offline, grpo):
    adapter = burnish.train(offline, method="sft", lora={"rank": 2}, optim={"lr": 3e-2}, steps=1, output="sft").model
    keys = grpo | {"model": adapter, "lora": {}, "kl": 0.1, "steps": 10, "batch_size": 1, "optim.lr": 1e-2}

    def logprobs(model):
        return torch.cat([result.logprobs for result in model.infer(tiny.branching_sequences(), Outputs(), 999)])

    start, live = logprobs(loaded(keys).policy.model), trained(keys)
    resumed = loaded(keys, Path("run/checkpoints/step-10"))
    assert (start - logprobs(tiny.load(grpo["model"]))).abs().max() > 0.1
    for job in (live, resumed):
        assert_close(logprobs(job.run.engines["reference"].model), start, atol=1e-5, rtol=0)
        assert (logprobs(job.policy.model) - start).abs().max() > 0.1


@pytest.mark.parametrize("baseline", ["group", "leave_one_out", "batch"])
def test_no_baseline_makes_an_advantage_out_of_rounding(baseline):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for scale in (True, False):
            assert not advantages([torch.tensor([0.35] * 7, dtype=dtype)], baseline, scale)[0].any()


def test_the_baselines_that_are_offered_for_groups_of_one_do_train(grpo):
    keys = grpo | {"rollout.group_size": 1, "steps": 1, "save": False}
    with pytest.raises(InputError, match=r"leave_one_out baseline.*batch or none"):
        burnish.train(keys, rl={"baseline": "leave_one_out"})
    assert not Path("run").exists()
    for baseline in ("batch", "none"):
        assert burnish.train(keys, rl={"baseline": baseline}, output=baseline).metrics[0]["grad_norm"] > 0


# Sampling


@pytest.mark.parametrize("forward", ["auto", "plain"])
@pytest.mark.parametrize(
    ("logits", "settings", "expected"),
    [([2, 1, 0], {"temperature": 0.5}, -0.1429), ([math.log(p) for p in (0.5, 0.3, 0.2)], {"top_k": 2}, -0.6931)],
    ids=["temperature", "top_k"],
)
def test_the_sampler_and_the_training_pass_give_one_known_logprob(grpo, model_of, forward, logits, settings, expected):
    keys = grpo | {"model": model_of("biased"), "forward": forward, "batch_size": 1, "kl": 0.1}
    job = loaded(keys, rollout={"group_size": 16, "max_new_tokens": 1, **settings})
    head = job.policy.model.network.lm_head
    head.weight.data.zero_()
    head.bias.data.fill_(-100)[10:13] = torch.tensor(logits)
    terms, results = job.algorithm.loss.terms, []
    job.algorithm.loss.terms = lambda given: results.extend(given) or terms(given)
    backward(job, 99)
    first = next(result for result in results if result.sequence.ids[-1] == 10)
    assert [first.logprobs.item(), first.sequence.attached["sampler_logprobs"].item()] == approx([expected] * 2, 1e-3)


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_one_prompt_is_sampled_from_the_new_weights_after_a_large_update_and_after_a_resume(grpo, llama, lora):
    keys = grpo | {"data": [{"prompt": "again"}], "lora": lora, "steps": 1, "optim.lr": 0.05}
    live, resumed = trained(keys), loaded(keys, Path("run/checkpoints/step-1"))
    old, new = map(transformers.AutoModelForCausalLM.from_pretrained, (llama, "run/model"))
    for run in (live, resumed):
        for sample in run.batches._rollouts.sampler.complete([run.job.data[0].ids], run.job.config.rollout, (0,)):
            sequence, drawn = TokenSequence.from_parts(sample.prompt, sample.ids), torch.tensor(sample.logprobs)
            assert_close(drawn, tiny.logprobs_by_hand(new, sequence)[1], atol=2e-5, rtol=0)
            assert (drawn - tiny.logprobs_by_hand(old, sequence)[1]).abs().max() > 0.05


def test_a_sleeping_vllm_is_woken_before_it_takes_new_weights_and_then_forgets_its_prefixes(monkeypatch):
    engine, server = Mock(), vllm_process.Server()
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=lambda **_: engine))
    monkeypatch.setattr(server, "_check_temperature", lambda: None)  # which needs a model
    server.start({})
    engine.reset_mock()
    server.sleep()
    server.reload("weights")
    assert [name for name, *_ in engine.mock_calls] == ["sleep", "wake_up", "collective_rpc", "reset_prefix_cache"]
    engine.reset_prefix_cache.return_value = False
    with pytest.raises(RuntimeError, match="kept its prefix cache"):
        server.reload("weights")


# Rewards


def test_an_endless_scorer_costs_seconds_and_leaves_no_thread_spinning():
    def endless(completions):
        while "hang" in completions:
            pass
        return [1.0] * len(completions)

    before, start = set(threading.enumerate()), time.monotonic()
    with reward_of({"source": endless, "timeout": 1}) as reward, ThreadPoolExecutor(1) as threads:
        assert threads.submit(totals, reward, answers("a", "hang", "b")).result() == [1, None, 1]
    assert time.monotonic() - start < 10
    assert within(5, lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("failure", [math.nan, math.inf, -math.inf, None])
def test_a_score_that_is_no_number_is_counted_and_stays_out_of_the_baseline(grpo, failure):
    parts = [{"source": lambda **_: [1.0, failure, 0.0, 1.0], "weight": 0.5, "name": name} for name in "ab"]
    batch = batch_of(loaded(grpo, reward=parts, batch_size=1, rl={"scale": False}))
    assert [float(s.attached["advantages"][0]) for s in sequences_of(batch)] == approx([1 / 3, -2 / 3, 1 / 3])
    assert (batch.metrics["failed"], batch.metrics["reward"]) == (1, approx(2 / 4))


def test_a_lone_survivor_is_not_trained_on_even_with_an_entropy_bonus(grpo):
    keys = grpo | {"reward": lambda **_: [None, 1.0, None, None, 0, 1, 0, 1], "batch_size": 2, "rl.entropy": 0.1}
    assert [sequence.score for sequence in sequences_of(batch_of(loaded(keys)))] == [0, 1, 0, 1]


def test_missing_answers_are_logged_apart_from_wrong_ones(grpo, monkeypatch):
    encode = partial(tiny.make_tokenizer().encode, add_special_tokens=False)
    script(monkeypatch, [[*encode(text), tiny.EOS] for text in ("#### 1,250", "#### 12500", "#### -1250", "")])
    keys = grpo | {"reward": "number", "data": [{"question": "Q", "answer": 1250}], "rollout.max_new_tokens": 16}
    metrics = batch_of(loaded(keys)).metrics
    assert (metrics["reward"], metrics["no_answer"], metrics["failed"]) == (0.25, 0.25, 0)


@pytest.mark.parametrize(
    ("ending", "right"),
    [("A: 7,000", 1), ("A: 7000.0", 1), ("A: -7000", 0), ("A: 7000.333333333333", 0), ("Then he has 7000", 0)],
)
def test_a_marker_reads_worked_solutions_on_both_sides(ending, right):
    work = "Plan A: 2 * 3500 = $<<2*3500=7000>>7,000 a year\n" if ending.startswith("A:") else ""
    gold = "He pays 14000 / 2 = <<14000/2=7000>>7000\nA: 7,000"
    with reward_of({"source": "number", "marker": "A:"}) as reward:
        assert totals(reward, answers(work + ending, gold=gold)) == [right]


# Checkpoints


@pytest.mark.parametrize("damage", ["unfinished", "truncated"])
def test_a_half_written_checkpoint_resumes_from_the_one_before_and_not_from_the_start(
    offline, monkeypatch, capsys, damage
):
    keep, real = 1 if damage == "unfinished" else 2, LoadedJob.save
    keys = offline | {"method": "sft", "steps": 4, "checkpoint": {"every": 2, "keep": keep}}

    def save(job, draft):
        real(job, draft)
        if damage == "unfinished" and draft.name.endswith("step-4"):
            shutil.copytree("unbroken", "run")  # what a kill at this moment leaves

    with monkeypatch.context() as patch:
        patch.setattr(LoadedJob, "save", save)
        burnish.train(keys, output="unbroken")
    if damage == "truncated":
        shutil.copytree("unbroken", "run")
        os.truncate("run/checkpoints/step-4/model/model.safetensors", 1000)
    capsys.readouterr()
    burnish.train(keys)
    notes = capsys.readouterr().err
    assert "Resuming from step 2." in notes
    assert any(line.startswith("Warning") and "step-4" in line for line in notes.splitlines())
    assert_same_run("unbroken", "run")
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-2", "step-4"][-keep:]


def test_a_stop_before_at_or_after_the_epochs_end_repeats_and_skips_no_row(offline):
    seen = []

    def recording(results):
        seen.extend(result.sequence.ids.tobytes() for result in results)
        return cross_entropy(results)

    keys = offline | {"method": "sft", "objective": recording, "steps": None, "epochs": 2, "optim.schedule": "cosine"}
    assert len(set(column(burnish.train(keys, output="unbroken"), "lr"))) == 6
    expected = seen.copy()
    assert len(expected) == 24 and len(set(expected[:12])) == len(set(expected[12:])) == 12
    for step in (2, 3, 4):
        seen.clear()
        interrupt(keys | {"output": str(step)}, step)
        burnish.train(keys, output=str(step))
        assert seen == expected
        assert_same_run("unbroken", str(step))


def test_ppo_resumes_at_the_epochs_end_and_only_with_its_kl_coefficient(grpo):
    keys = grpo | {"method": "ppo", "kl": 0.2, "steps": 4, "rollout.group_size": 1, "critic.optim.lr": 1e-3}
    burnish.train(keys, output="unbroken")
    interrupt(keys, 3)
    with pytest.raises(InputError, match=r"kl was 0\.2 and is now 0\.05"):
        burnish.train(keys, kl=0.05)
    burnish.train(keys)
    assert_same_run("unbroken", "run")
    tiny.assert_identical(*(Path(run, "checkpoints/step-4/critic") for run in ("unbroken", "run")))


def test_a_new_file_is_not_entered_at_the_old_files_position(tmp_path, offline):
    burnish.train(offline, method="sft", steps=1)
    rows, new = tiny.read_jsonl(Path(offline["data"])), {"prompt": "New?", "completion": "yes"}
    for other in ([new, *rows[1:]], [*rows, new]):
        with pytest.raises(InputError, match=r"the rows.* differ"):
            burnish.train(offline, method="sft", data=tiny.write_jsonl(tmp_path / "other.jsonl", other))


# Other processes

ROWS = [
    {"prompt": f"Is {n} big?", "completion": "yes" + "!" * 3 * n, "text": "one, " * (n + 1)}
    | {"responses": [f"no{'.' * n}", f"yes, {n}", "nay"], "scores": [0, 2, n % 2], "safe": [False, True, n % 2 > 0]}
    for n in range(6)
]
ONLINE = {"reward": tiny.checksum, "rollout": {"group_size": 3, "max_new_tokens": 4, "eos_ids": list(range(3, 60))}}


def fails_but_once(prompts, **_):
    return [1.0 if "Is 0" in prompt else None for prompt in prompts]


# Six rows in batches of five. test_parallel.py has the other losses on data ranks.
UNEVEN = {
    **{name: VARIANTS[name] for name in ("pretrain", "cost", "ipo", "simpo", "orpo", "stable_alignment")},
    **{preset: ONLINE | {"rl.preset": preset} for preset in ("dr_grpo", "gspo", "cispo", "reinforce++")},
    "sft": {"method": "sft", "eval_data": ROWS[:5]},
    "evaluated-on-one": {"method": "sft", "eval_data": ROWS[:1], "steps": 1},
    "one-survivor": {"method": "ppo", "reward": fails_but_once, "rollout.max_new_tokens": 4, "steps": 1},
}
REPLIES = ("yes", "no, not at all")


def observed(keys):
    """Trains, and notes this process's gradients before each update, its rows and its samples."""
    found, sample = SimpleNamespace(gradients=[], rows=[], samples=[]), TreeSampler.step

    def before_update(optimizer, *_):
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        found.gradients.append(torch.cat([weight.grad.flatten() for weight in weights]).tolist())

    def objective(results):
        found.rows += [result.sequence.num_trained for result in results if result.logprobs.requires_grad]
        return cross_entropy(results)

    def sampler(own, requests):
        sample(own, requests)
        found.samples += [request.sample.ids for request in requests if request.sample.finished]

    with pytest.MonkeyPatch.context() as patch, register_optimizer_step_pre_hook(before_update):
        patch.setattr(TreeSampler, "step", sampler)
        patch.setattr("burnish.algorithms.sft.cross_entropy", objective)
        found.outcome = burnish.train(keys)
    return found


def on_a_rank(runs, scorers):
    torch.manual_seed(1234)
    own = {name: scores_from(path, *REPLIES) for name, path in scorers.items()}
    own |= {name: observed(keys | {"output": f"two-{name}", "parallel.data": 2}) for name, keys in runs.items()}
    both = [None, None]
    dist.all_gather_object(both, own)
    return {name: [rank[name] for rank in both] for name in own}


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory, model_of):
    """One pair of processes serves all the tests below, since starting them takes longer than the runs."""
    home = tmp_path_factory.mktemp("elsewhere")
    base = FLOAT32 | {"model": model_of("llama"), "data": ROWS, "steps": 2, "batch_size": 5, "shuffle": False}
    runs = {name: base | {"save": False, "optim": {"lr": 0, "clip": 0}} | keys for name, keys in UNEVEN.items()}
    flat = {"model": tiny.make_model(home / "flat", initializer_range=0.01), "data": ROWS[:1], "steps": 1}
    flat |= {"reward": tiny.checksum, "rollout": {"group_size": 2, "min_new_tokens": 32, "max_new_tokens": 32}}
    runs |= {name: base | flat | {"save": False, "seed": seed} for name, seed in (("one", 1), ("again", 1), ("two", 2))}
    runs["sharded"] = base | {"method": "sft", "steps": 4, "checkpoint.every": 2, "parallel.shard": "optimizer"}

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        lora = base | {"lora": {"rank": 2}, "optim.lr": 1e-2}
        reward = trained(lora | {"method": "reward", "output": "reward"})
        ppo = trained(lora | ONLINE | {"method": "ppo", "critic.optim.lr": 1e-2, "output": "ppo"})
        live = {"reward": reward.policy.model, "critic": ppo.run.engines["critic"].model}
        scorers = {"reward": home / "reward/model", "critic": home / "ppo/checkpoints/step-2/critic"}
        for name in live:
            export(scorers[name], merged := home / f"merged-{name}", merge=True)
            scorers[merged.name] = merged
        Job(load_config(runs["pretrain"]))  # tokenised before the ranks start, as `burnish train` does it
        ranks = launch(partial(on_a_rank, runs, scorers), 2, "cpu", 120, PRELOAD)
    return SimpleNamespace(home=home, runs=runs, ranks=ranks, live=live, scorers=scorers, template=reward.job.template)


@pytest.mark.parametrize("case", UNEVEN)
def test_two_ranks_with_uneven_or_empty_shares_get_the_gradient_of_one_process(elsewhere, case):
    alone = observed(elsewhere.runs[case])
    for rank in elsewhere.ranks[case]:
        assert len(alone.gradients) >= len(alone.outcome.metrics)
        for ours, expected in zip(rank.gradients, map(torch.tensor, alone.gradients), strict=True):
            assert expected.any()
            assert_close(torch.tensor(ours), expected, atol=1e-5 * max(1, float(expected.abs().max())), rtol=0)
        assert rank.outcome.evaluations == [approx(line, abs=1e-5) for line in alone.outcome.evaluations]


def test_two_ranks_train_on_each_row_once_and_evaluate_no_filler(elsewhere):
    first, second = elsewhere.ranks["sft"]
    assert first.rows and second.rows
    assert sorted(first.rows + second.rows) == [len(row["completion"]) + 1 for row in ROWS]
    for case, count in (("sft", 5), ("evaluated-on-one", 1)):
        assert elsewhere.ranks[case][0].outcome.evaluations[0]["records"] == count


def test_two_ranks_draw_different_answers_that_follow_the_runs_seed(elsewhere):
    one, again, two = ([rank.samples for rank in elsewhere.ranks[name]] for name in ("one", "again", "two"))
    assert one == again
    drawn = [tuple(ids) for [ids] in one + two]
    assert len(set(drawn)) == 4 and set(map(len, drawn)) == {32}


def test_a_checkpoint_without_one_ranks_shard_gives_way_to_the_one_before(elsewhere, capsys):
    shutil.copytree(elsewhere.home / "two-sharded", "run")
    shards = sorted(Path("run/checkpoints/step-4/optimizer").glob("*.safetensors"))
    assert len(shards) == 2
    shards[1].unlink()
    outcome = burnish.train(elsewhere.runs["sharded"], output="run", steps=5)  # a finished run needs no optimizer
    notes = capsys.readouterr().err
    assert f"{shards[1].name} is missing" in notes and "Resuming from step 2." in notes
    assert column(outcome, "loss")[:4] == approx(column(elsewhere.ranks["sharded"][0].outcome, "loss"), abs=1e-5)


@pytest.mark.parametrize("name", ["reward", "critic"])
def test_a_lora_head_scores_in_another_process_as_it_did_in_training(elsewhere, name):
    prompt = Conversation([{"role": "user", "content": "hi"}])
    chats = [elsewhere.template.closed_sequence(prompt, [{"role": "assistant", "content": r}]) for r in REPLIES]
    expected = [
        float(r.scores[-1]) for r in elsewhere.live[name].infer(chats, Outputs(logprobs=False, scores=True), 99)
    ]
    assert abs(expected[0] - expected[1]) > 1e-3
    for saved in (name, f"merged-{name}"):
        assert elsewhere.ranks[saved][0] == approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["reward", "merged-reward", "critic", "merged-critic"])
def test_a_checkpoint_that_lost_its_head_cannot_score(elsewhere, name):
    [file] = Path(shutil.copytree(elsewhere.scorers[name], "headless")).glob("*.safetensors")
    kept = {key: value.clone() for key, value in load_file(file).items() if "score" not in key}
    save_file(kept, file, {"format": "pt"})
    with pytest.raises(InputError, match="no score head"):
        scores_from("headless", "yes")


def test_a_producer_that_raises_from_its_second_batch_on_is_named_with_its_cause_and_ended(grpo, cli, monkeypatch):
    teams, batches, real = [], [], Sampler.complete

    def team(*_, **__):
        """Ray's part, played in this process: each real replacement would import torch anew."""
        state = {}
        teams.append(Mock(run=lambda job, *task: [Report.of(lambda: pickle.loads(job)(state, *task))]))
        return teams[-1]

    def complete(*given):
        batches.append(1)
        return real(*given) if len(batches) == 1 else 1 / 0

    monkeypatch.setattr("burnish.rollout.pool.Team", team)
    monkeypatch.setattr("burnish.rollout.pool._watch_for_stop", lambda _: None)
    monkeypatch.setattr("burnish.rollout.pool.connected", lambda *_: nullcontext())
    monkeypatch.setattr("ray.wait", lambda calls, timeout: (calls, []))
    for name in ("ray.put", "ray.get"):
        monkeypatch.setattr(name, lambda value: value)
    monkeypatch.setattr(Sampler, "complete", complete)
    done = cli("train", grpo | {"rollout.workers": 1})
    assert done.code == 1 and "rollout worker 0 failed 3 times in a row. The last time: ZeroDivisionError" in done.err
    assert [own.end.call_count for own in teams] == [1, 1, 1]
    assert Path("run/checkpoints/step-1").is_dir()
