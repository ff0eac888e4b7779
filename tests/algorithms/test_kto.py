"""KTO: its loss, its baseline and its labels."""

import pytest
import torch
import transformers
from pytest import approx

import burnish
from burnish import InputError
from burnish.config.loading import load_config
from burnish.data.groups import TokenSequence
from burnish.training.job import Job

from support import tiny
from support.interruptions import assert_same_run, interrupt
from support.jobs import backward, batch_of, column, loaded, sequences_of

ROWS = [
    {"prompt": f"Is {n} {'very ' * (n % 3)}big?", "completion": f"yes, {n}" + "!" * n, "label": n % 3 == 0}
    for n in range(9)
]


@pytest.fixture
def keys(offline):
    return offline | {"method": "kto", "data": ROWS, "shuffle": False}


def moved(run):
    """Towards the completions' tokens, so that the mismatched pairs' mean is above 0."""
    run.policy.model.network.lm_head.weight.data *= 0.5
    return run


def job_of(keys, rows, **changes):
    return Job(load_config(keys | {"data": rows} | changes))


def trained_texts(job, group):
    return [job.template.decode(sequence.ids[sequence.trained]) for sequence in group]


@pytest.mark.parametrize("micro_tokens", [1, 1000])
@pytest.mark.parametrize("has_baseline", [True, False])
def test_the_loss_and_its_gradient_are_the_formula_whatever_the_micro_batch(keys, llama, micro_tokens, has_baseline):
    settings = {"beta": 0.3, "desirable_weight": 2, "undesirable_weight": 1.1, "baseline": has_baseline}
    run = moved(loaded(keys, kto=settings))
    batch = batch_of(run)
    metrics = backward(run, micro_tokens, batch)

    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(llama) for _ in range(2))
    policy.load_state_dict(run.policy.model.network.state_dict())

    def log_ratio(sequence):
        return (tiny.logprobs_by_hand(policy, sequence)[1] - tiny.logprobs_by_hand(reference, sequence)[1]).sum()

    rows = sequences_of(batch)
    swapped = [
        TokenSequence.from_parts(s.ids[~s.trained], rows[i - 1].ids[rows[i - 1].trained]) for i, s in enumerate(rows)
    ]
    estimate = torch.stack(list(map(log_ratio, swapped))).mean().item()
    baseline, ratios = estimate * has_baseline, torch.stack(list(map(log_ratio, rows)))
    good, bad = ratios[[0, 3]], ratios[[1, 2]]
    loss = (
        2 * (1 - (0.3 * (good - baseline)).sigmoid()).sum() + 1.1 * (1 - (0.3 * (baseline - bad)).sigmoid()).sum()
    ) / 4
    loss.backward()
    assert estimate > 1
    expected = {"loss": loss, "desirable_reward": 0.3 * good.mean(), "margin": 0.3 * (good.mean() - bad.mean())}
    assert {name: metrics[name] for name in expected} == approx({k: v.item() for k, v in expected.items()}, abs=1e-4)
    assert metrics["baseline"] == approx(baseline, abs=1e-4)
    torch.testing.assert_close(tiny.gradients(run.policy.model.network), tiny.gradients(policy), rtol=1e-3, atol=1e-5)


def test_a_negative_estimate_is_0_and_a_batch_with_one_prompt_keeps_the_baseline_before(keys):
    run = loaded(keys)
    run.policy.model.network.lm_head.weight.data *= 3
    assert backward(run)["baseline"] == 0
    run = moved(loaded(keys))
    before = backward(run, step=2)["baseline"]
    assert before > 0.5 and backward(run, step=3)["baseline"] == approx(before)


def test_the_halves_of_a_pair_are_never_each_others_mismatch(keys):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in ROWS[:2]]
    halves = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    run = moved(loaded(keys, data=halves))
    asked = []
    forward = run.policy.forward
    run.policy.forward = lambda groups: asked.extend(groups) or forward(groups)
    backward(run)
    assert [run.job.template.decode(group[0].ids) for group in asked] == [
        *["u:Is 0 big?a:no"] * 2,
        *["u:Is 1 very big?a:no"] * 2,
    ]
    whole, apart = (backward(moved(loaded(keys, data=rows, kto={"baseline": False}))) for rows in (pairs, halves))
    assert [whole[name] for name in ("loss", "margin")] == approx([apart[name] for name in ("loss", "margin")])


@pytest.mark.parametrize(
    "labels",
    [
        (True, False),
        (1, 0),
        (1.0, 0.0),
        ("+1", "-1"),
        ("TRUE", " false"),
        ("Yes", "no"),
        ("thumbs_up", "Thumbs Down"),
        ("👍🏽", "👎"),
    ],
)
def test_labels_are_read_as_people_save_them(keys, labels):
    rows = [row | {"label": label} for row, label in zip(ROWS, [*labels, None, ""], strict=False)]
    data = job_of(keys, rows).data
    assert [group[0].score > 0 for group in data] == [True, False] and data.dropped == {"no label": 2}


def test_a_table_with_other_names_and_a_chat_whose_last_reply_is_judged(keys, tmp_path):
    (table := tmp_path / "votes.csv").write_text("question,response,vote\nOne?,1,up\nTwo?,3,down\n")
    job = job_of(keys, str(table), columns={"label": "vote"})
    assert [(*trained_texts(job, group), group[0].score) for group in job.data] == [("1", 1), ("3", 0)]
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "wxyz", strict=True)]
    job = job_of(keys, [{"messages": chat, "kto_tag": False}])
    assert trained_texts(job, job.data[0]) == ["z"] and job.data[0][0].score == 0


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([ROWS[0] | {"label": 4}], "'label' is 4, and should say whether"),
        ([row | {"label": label} for row, label in zip(ROWS, (1, 0, -1), strict=False)], "0 may mean no verdict"),
        ([{"prompt": "a", "completion": "b"}], "no label among the columns prompt, completion"),
        ([{"text": "a", "label": True}], "no prompt and completion"),
        ([{"prompt": "a", "responses": list("bcd"), "scores": [1, 2, 3]}], "ranks 3 completions"),
    ],
)
def test_rows_that_do_not_say_what_is_desirable_are_refused(keys, rows, message):
    with pytest.raises(InputError, match=message):
        job_of(keys, rows)


def test_unbalanced_labels_get_the_weights_that_balance_them(keys, cli, tmp_path):
    keys |= {"data": tiny.write_jsonl(tmp_path / "thumbs.jsonl", ROWS)}
    assert "kto.desirable_weight between 2 and 2.67" in cli("check", keys).err
    assert "balance" not in cli("check", keys, "kto.desirable_weight=2").err
    assert "needs two prompts per step" in cli("check", keys, "batch_size=1").err


def test_a_run_learns_resumes_exactly_and_is_evaluated_against_its_start(keys, cli, tmp_path):
    data = tiny.write_jsonl(tmp_path / "thumbs.jsonl", ROWS)
    keys |= {"data": data, "eval_data": data, "steps": 6, "kto.desirable_weight": 2}
    outcome = burnish.train(keys, output="unbroken")
    first, last = outcome.evaluations
    assert first["loss"] == approx(2 / 3, abs=1e-5) and last["loss"] < 0.62 and last["margin"] > 0.2
    interrupt(keys, 5)  # the next batch has one row, and needs the stored baseline
    burnish.train(keys)
    assert column(outcome, "baseline")[5] == approx(column(outcome, "baseline")[4])
    assert_same_run("unbroken", "run")
    assert f"{last['margin']:.3f}"[:-1] in cli("eval", "run").out
