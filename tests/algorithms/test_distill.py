"""Distillation: its loss, its rows, and the teachers that it takes."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx

import burnish
from burnish import InputError
from burnish.config.loading import load_config
from burnish.data.prompts import Prompt
from burnish.model import loading
from burnish.training.job import Job

from support import agents, tiny
from support.distillation import divergence_by_hand
from support.interruptions import assert_same_run, interrupt
from support.jobs import backward, batch_of, column, loaded, sequences_of

PROMPTS = [{"prompt": f"Is {n} {'very ' * (n % 3)}big?"} for n in range(8)]
REPLIES = [row | {"completion": f"yes, {n}" + "!" * n} for n, row in enumerate(PROMPTS)]
MIXED = [*REPLIES[:2], *PROMPTS[2:4], *REPLIES[4:6], PROMPTS[6], REPLIES[7]]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("teacher"), "qwen3", seed=1, hidden_size=48, vocab_size=270)


@pytest.fixture
def keys(offline, teacher):
    return offline | {"method": "distill", "teacher": teacher, "data": PROMPTS, "rollout.max_new_tokens": 6}


def by_hand(student, teacher, sequences, beta, temperature=1.0, vocabulary=tiny.VOCABULARY):
    """The mean divergence, and the student's gradients."""
    student, teacher = map(transformers.AutoModelForCausalLM.from_pretrained, (student, teacher))
    divergences = []
    for branch in (branch for sequence in sequences for branch in sequence.branches):
        ids = torch.tensor(branch.ids).long()[None]
        ours, theirs = student(ids), teacher(ids.where(ids < teacher.config.vocab_size, tiny.PAD))
        logits = (side.logits[0, :-1, :vocabulary][branch.trained[1:]] / temperature for side in (ours, theirs))
        divergences.append(divergence_by_hand(*logits, beta))
    (loss := torch.cat(divergences).mean()).backward()
    return loss.item(), tiny.gradients(student)


def assert_step_is_the_formula(run, micro_tokens=None, **settings):
    config, batch = run.job.config, batch_of(run)
    metrics = backward(run, micro_tokens, batch)
    loss, gradients = by_hand(config.model, config.teacher, sequences_of(batch), config.distill.beta, **settings)
    assert metrics["loss"] == metrics["divergence"] == approx(loss, rel=1e-4)
    torch.testing.assert_close(tiny.gradients(run.policy.model.network), gradients, rtol=1e-3, atol=1e-5)
    return batch, metrics


@pytest.mark.parametrize(
    ("beta", "forward", "micro_tokens"),
    [(1, "auto", 1), (0.5, "auto", 999), (0.5, "plain", 1), (0, "plain", 1), (1, "plain", 1)],
)
def test_rows_with_replies_and_samples_share_one_mean(keys, beta, forward, micro_tokens):
    keys |= {"data": MIXED, "batch_size": 8, "rollout.group_size": 2, "rollout.temperature": 0.8}
    run = loaded(keys, distill={"beta": beta}, forward=forward)
    batch, metrics = assert_step_is_the_formula(run, micro_tokens, temperature=0.8)
    assert sorted(map(len, batch.groups)) == [1] * 5 + [2] * 3 and 0 < metrics["logprob_gap"] + 1e-9 < 1e-4


def test_a_student_with_more_spare_rows_than_its_teacher(keys, llama):
    run = loaded(keys, model=tiny.make_model(Path("wide"), vocab_size=500), teacher=llama)
    batch, metrics = assert_step_is_the_formula(run)
    assert any((sequence.context >= tiny.VOCABULARY).any() for sequence in sequences_of(batch))
    assert metrics["logprob_gap"] < 1e-4


def test_a_teacher_on_the_eager_fallback_or_offloaded(keys, model_of):
    assert_step_is_the_formula(loaded(keys, data=REPLIES, teacher=model_of("alibi")))
    run = loaded(keys, data=REPLIES, parallel={"offload": "idle"})
    assert run.run.engines["teacher"].model.rests_on_host
    assert_step_is_the_formula(run)


def test_a_teacher_whose_logits_are_not_those_of_its_final_states_is_refused(keys, model_of, monkeypatch):
    forward = transformers.BloomForCausalLM.forward

    def doubled(*arguments, **keywords):
        output = forward(*arguments, **keywords)
        output.logits *= 2
        return output

    monkeypatch.setattr(transformers.BloomForCausalLM, "forward", doubled)
    with pytest.raises(InputError, match="changes its logits after the last layer"):
        loaded(keys, teacher=model_of("alibi"))


def test_the_teacher_computes_a_shared_prompt_once(keys):
    run = loaded(keys | {"rollout.group_size": 4})
    model, lengths = run.run.engines["teacher"].model, []
    model.network.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].numel()))
    batch = batch_of(run)
    computed = backward(run, batch=batch)["computed_tokens"]
    assert sum(lengths) == computed < sum(len(sequence.ids) for sequence in sequences_of(batch)) / 2


def test_another_tokenizer_is_refused_before_weights_load_and_further_tokens_are_left_out(keys, monkeypatch, caplog):
    longer = tiny.make_tokenizer()
    longer.add_tokens(["<think>"])
    further = tiny.make_model(Path("further"), tokenizer=longer, vocab_size=270, seed=1)
    assert_step_is_the_formula(loaded(keys, model=keys["teacher"], teacher=further, data=REPLIES), vocabulary=260)
    assert "1 tokens that the student lacks" in caplog.text

    other = Path(tiny.make_model(Path("other")), "tokenizer.json")
    described = json.loads(other.read_text())
    vocabulary = described["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    other.write_text(json.dumps(described))
    monkeypatch.setattr(loading, "open_model", None)
    with pytest.raises(InputError, match=r"teacher: .*other has another tokenizer than .*'x' is \d+ there"):
        burnish.train(keys, teacher="other")
    with pytest.raises(InputError, match="it has no token '<think>'"):
        burnish.train(keys, model=further)


def test_check_counts_the_teacher_and_names_a_wrong_one(keys, cli):
    keys |= {"data": tiny.write_jsonl(Path("rows.jsonl"), MIXED)}
    assert "\nteacher: 0.13 GiB" in cli("check", keys).out
    refused = cli("check", keys | {"teacher": "./no/such"})
    assert refused.code == 2 and "teacher: './no/such' is neither" in refused.err


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def test_which_rows_are_sampled(keys, caplog):
    with_reply = [{"question": "a", "answer": 1}, {"messages": turns("a", "b")}, {"text": "a b"}]
    with_reply += [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    without = [
        {"prompt": "a", "completion": ""},
        {"messages": turns("a", "b", "c")},
        {"instruction": "a", "input": "b"},
    ]

    def sampled(rows, **changes):
        return [isinstance(record, Prompt) for record in Job(load_config(keys | {"data": rows} | changes)).data]

    assert sampled(with_reply + without) == [False] * 4 + [True] * 3
    assert "4 rows are distilled as they are, and the student samples on 3" in caplog.text
    assert (
        sampled(with_reply[:2], distill={"on_policy": True})
        == sampled(with_reply[:1] * 2, reward="number")
        == [True] * 2
    )
    assert not Job(load_config(keys | {"data": with_reply})).plan.cache_tokens
    assert "so the rollout settings change nothing" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": None}, "'teacher' is missing"),
        ({"method": "sft"}, "is for method"),
        ({"kl": 0.1}, "'kl' is for method"),
    ],
)
def test_settings_that_do_not_fit_are_refused(keys, changes, message):
    with pytest.raises(InputError, match=message):
        Job(load_config(keys | changes))


@pytest.mark.parametrize(
    ("rows", "changes"),
    [(REPLIES, {}), (PROMPTS, {"lora": {"rank": 4}, "optim.lr": 0.02}), (MIXED, {"rollout.steps_per_round": 2})],
)
def test_the_held_out_divergence_falls_and_resume_is_exact(keys, cli, rows, changes):
    data = tiny.write_jsonl(Path("rows.jsonl"), rows)
    held_out = tiny.write_jsonl(Path("held.jsonl"), [row | {"prompt": f"{row['prompt']}?"} for row in rows])
    keys |= {"data": data, "eval_data": held_out, "steps": 6, "batch_size": 2, "shuffle": False, "optim.lr": 5e-3}
    outcome = burnish.train(keys | changes, output="unbroken")
    before, after = outcome.evaluations
    assert after["divergence"] < 0.9 * before["divergence"] and after["records"] == 8
    assert min(column(outcome, "grad_norm")) > 0 and min(column(outcome, "tokens")) > 0
    assert not any("reward" in name for line in (*outcome.metrics, after) for name in line)
    if rows is not REPLIES:
        assert {sample["reward"] for sample in tiny.read_jsonl(Path("unbroken/samples.jsonl"))} == {None}
    interrupt(keys | changes, 3)
    burnish.train(keys | changes)
    assert_same_run("unbroken", "run")
    assert json.loads(cli("eval", "run").out)["divergence"] == approx(after["divergence"], rel=1e-4)


def test_a_reward_is_logged_and_an_objective_can_add_cross_entropy(keys):
    plain, rewarded = (
        burnish.train(keys, steps=1, output=name, reward=r) for name, r in (("a", None), ("b", tiny.checksum))
    )
    assert column(rewarded, "loss") == column(plain, "loss") and column(rewarded, "reward")[0] > 0

    def objective(results):
        divergence, logprobs = (sum(getattr(r, name).sum() for r in results) for name in ("divergence", "logprobs"))
        return {"divergence": burnish.Term(divergence, "token", 1.0), "nll": burnish.Term(-logprobs, "token", 0.5)}

    keys |= {"data": REPLIES, "rollout.max_new_tokens": None}
    runs = loaded(keys, objective=objective), loaded(keys), loaded(keys, method="sft", teacher=None)
    both, divergence, entropy = (backward(run) and tiny.gradients(run.policy.model.network) for run in runs)
    torch.testing.assert_close(both, {name: divergence[name] + 0.5 * entropy[name] for name in both})


@pytest.mark.parametrize("forward", ["auto", "plain"])
@pytest.mark.parametrize("branches", [False, True])
def test_an_episode_is_distilled_at_its_sampled_tokens(keys, branches, forward):
    keys |= {"env": agents.Echo, "data": REPLIES, "forward": forward, "batch_size": 2}
    batch, metrics = assert_step_is_the_formula(loaded(keys, chat_template=agents.FORGETFUL if branches else "auto"))
    assert batch.metrics["turns"] >= 2 and metrics["logprob_gap"] < 1e-4
    assert all(bool(sequence.branch_starts) == branches for sequence in sequences_of(batch))
    assert sum(sequence.num_trained for sequence in sequences_of(batch)) == batch.metrics["completion_tokens"]


def test_tools_need_no_reward_and_an_environments_own_is_logged(keys):
    keys |= {"steps": 1, "eval_data": {"one": PROMPTS[:1], "two": PROMPTS[1:3]}}
    for name, changes in {"tools": {"tools": ["calculator"]}, "env": {"env": agents.Echo}}.items():
        outcome = burnish.train(keys | changes, output=name)
        for line in (*outcome.metrics, *outcome.evaluations):
            assert line["divergence"] > 0 and line["turns"] >= 1 and ("reward" in line) == (name == "env")
        low, high = sorted(line[f"{part}/divergence"] for part in ("one", "two"))
        assert low < line["divergence"] < high
