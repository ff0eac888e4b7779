"""`checkpoint.best`, `eval.patience` and several evaluation sets."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

import burnish
from burnish import InputError
from burnish.config.best import BestMetric
from burnish.store.result import result_in
from burnish.training import run_folder, trainer

from support import tiny
from support.interruptions import assert_same_run, interrupt

GRADES = [0, 1, 5, 3, 5, 2, 9, 4]  # by step


class Grader:
    def on_evaluate(self, args, state, control, metrics, **_):
        metrics["eval_grade"] = GRADES[state.global_step]


@pytest.fixture
def graded(offline):
    keys = {"method": "sft", "steps": 5, "eval_data": offline["data"], "eval.every": 1, "eval.limit": 2}
    return offline | keys | {"checkpoint.best": "max:grade", "checkpoint.keep": 1, "checkpoint.every": 4}


def saved(run="run"):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


def test_the_best_checkpoint_stays_and_is_the_result_until_a_better_one_comes(graded, capsys):
    outcome = burnish.train(graded, callbacks=Grader)
    assert (outcome.step, saved()) == (2, [2, 5])  # of equals, the earliest
    assert [line["grade"] for line in outcome.evaluations] == GRADES[:6]
    tiny.assert_identical(outcome.model, Path("run/checkpoints/step-2/model"))
    assert result_in(Path("run")) == Path("run/checkpoints/step-2/model")
    tiny.assert_identical(burnish.export("run", "exported"), outcome.model)

    shutil.rmtree("run/checkpoints/step-2")
    assert burnish.train(graded, callbacks=Grader).step == 2
    assert result_in(Path("run")) == Path("run/model")
    tiny.assert_identical(Path("exported"), outcome.model)

    del graded["checkpoint.best"]  # the stored one holds
    assert (burnish.train(graded, steps=7, callbacks=Grader).step, saved()) == (6, [6, 7])
    assert burnish.train(graded, steps=7, **{"checkpoint.best": None}).step == 7


def test_patience_ends_the_run_for_good_until_it_is_raised(graded, capsys):
    graded |= {"steps": 7, "eval.patience": 2}
    outcome = burnish.train(graded, callbacks=Grader)
    assert (len(outcome.metrics), outcome.step, saved()) == (4, 2, [2, 4])
    assert burnish.train(graded, callbacks=Grader) == outcome
    assert "finished at step 4. Raise eval.patience" in capsys.readouterr().err
    outcome = burnish.train(graded, callbacks=Grader, **{"eval.patience": 4})
    assert (len(outcome.metrics), outcome.step) == (7, 6)


class Killed(BaseException):
    pass


def test_a_run_ends_the_same_after_a_kill_at_each_save_prune_and_copy(graded, monkeypatch):
    graded |= {"steps": 7, "eval.patience": 2}
    burnish.train(graded, output="unbroken", callbacks=Grader)
    seen = set()

    def dying_once(function, place):
        def call(*arguments, **keywords):
            if (moment := (function, place(arguments))) not in seen:
                seen.add(moment)
                raise Killed
            return function(*arguments, **keywords)

        return call

    for name in ("save_checkpoint", "prune"):
        monkeypatch.setattr(trainer, name, dying_once(getattr(trainer, name), lambda arguments: arguments[1]))
    monkeypatch.setattr(run_folder, "copy_model", dying_once(run_folder.copy_model, lambda arguments: 0))
    for _ in range(8):
        try:
            outcome = burnish.train(graded, callbacks=Grader)
        except Killed:
            continue
    assert (len(seen), outcome.step, saved()) == (7, 2, [2, 4])
    assert_same_run("unbroken", "run")


def test_a_damaged_best_checkpoint_gives_way_to_the_next_best(graded, capsys):
    keys = graded | {"checkpoint.keep": 9, "checkpoint.every": 1}
    interrupt(keys | {"checkpoint.best": "loss"}, 4)
    losses = {line["step"]: line["loss"] for line in tiny.read_jsonl(Path("run/eval.jsonl"))}
    assert losses[0] > losses[1] > losses[2] > losses[3]
    Path("run/checkpoints/step-1/model/model.safetensors").write_text("cut")
    assert burnish.train(keys, **{"checkpoint.best": "max:loss"}).step == 2
    said = capsys.readouterr().err
    assert "step-1 is damaged, so the next best" in said and "than the model had before training" in said


def test_the_direction_is_known_for_our_metrics():
    higher = ["reward", "eval_accuracy", "margin", "pass@8", "reward/format", "math/reward", "math/reward/format"]
    lower = ["loss", "eval_loss", "eval/loss", "sft_loss", "chat/loss", "cost", "unsafe", "min:reward"]
    assert [name for name in higher + lower if BestMetric.parse(name).higher_is_better] == higher


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"checkpoint.best": "los"}, "Did you mean 'loss'"),
        ({"checkpoint.best": "reward"}, "sft has no 'reward'"),
        ({"checkpoint.best": "accuracy"}, "sft has no 'accuracy'"),
        ({"eval_data": None, "eval.every": 0, "eval.limit": None}, "need eval_data"),
        ({"save": False}, "need save=true"),
    ],
)
def test_what_cannot_choose_a_best_checkpoint_is_refused_before_the_model_loads(graded, keys, message):
    with pytest.raises(InputError, match=message):
        burnish.train(graded | keys)
    assert not Path("run").exists()


def test_a_metric_that_the_evaluation_lacks_is_refused_before_the_first_step(graded):
    with pytest.raises(InputError, match="has no 'grade'"):
        burnish.train(graded)
    assert not Path("run/metrics.jsonl").exists()


def test_named_sets_are_each_what_they_are_alone_and_together_what_one_file_is(offline, cli):
    rows = tiny.read_jsonl(Path(offline["data"]))
    keys = {"model": offline["model"], "method": "rrhf", "device": "cpu"}
    sets = {"small": tiny.write_jsonl(Path("a.jsonl"), rows[:3]), "large": rows[3:]}
    together = burnish.evaluate(keys, eval_data=sets)
    for prefix, data in [("small/", rows[:3]), ("large/", rows[3:]), ("", rows)]:
        alone = burnish.evaluate(keys, data=data)
        for name in ("loss", "accuracy", "margin", "records"):
            assert together[prefix + name] == approx(alone[name], rel=1e-5)
    typed = json.loads(cli("eval", keys, {"eval_data.small": "a.jsonl", "eval_data.all": offline["data"]}).out)
    assert (typed["small/loss"], typed["all/loss"]) == approx((together["small/loss"], together["loss"]), rel=1e-5)


def test_a_named_set_chooses_the_best_checkpoint_of_rl_and_eval_saves_its_samples(grpo):
    rows = tiny.read_jsonl(Path(grpo["data"]))
    sets = {"easy": tiny.write_jsonl(Path("a.jsonl"), rows[:2]), "hard": tiny.write_jsonl(Path("b.jsonl"), rows[2:5])}
    outcome = burnish.train(grpo, eval_data=sets, eval={"every": 1, "samples": 2}, checkpoint={"best": "hard/reward"})
    samples = tiny.read_jsonl(Path("run/eval_samples.jsonl"))
    for line in outcome.evaluations:
        for name, count in (("easy", 4), ("hard", 6)):
            own = [sample for sample in samples if (sample["step"], sample["set"]) == (line["step"], name)]
            assert (len(own), tiny.mean_of(own, "reward")) == (count, approx(line[f"{name}/reward"]))
    best = max(outcome.evaluations[1:], key=lambda line: line["hard/reward"])
    assert outcome.step == best["step"]

    found = burnish.evaluate("run")
    assert found["hard/reward"] == approx(best["hard/reward"])
    [file] = outcome.output.glob("eval_samples-*.jsonl")
    assert [line["completion"] for line in tiny.read_jsonl(file)] == [
        sample["completion"] for sample in samples if sample["step"] == best["step"]
    ]
    assert tiny.read_jsonl(Path("run/eval_samples.jsonl")) == samples
    burnish.evaluate("run", eval={"against": grpo["model"]})
    burnish.evaluate(model=grpo["model"], data=rows[:2], reward=grpo["reward"], rollout={"max_new_tokens": 2})
    assert [len(list(Path(folder).glob("eval_samples-*"))) for folder in ("run", "runs/eval")] == [2, 1]


@pytest.mark.parametrize("method", ["kto", "distill"])
def test_methods_with_an_evaluation_of_their_own_report_each_set(llama, model_of, method):
    rows = [{"prompt": f"Is {n} big?", "completion": "yes" + "!" * n, "label": n % 3 > 0} for n in range(6)]
    keys = {"eval.against": model_of("qwen3")}
    if method == "distill":
        rows = [{"prompt": row["prompt"]} for row in rows]
        keys = {"teacher": model_of("qwen3"), "rollout.max_new_tokens": 3, "eval.temperature": 0}
    together = burnish.evaluate(keys, method=method, model=llama, eval_data={"a": rows[:2], "b": rows[2:]})
    alone = burnish.evaluate(keys, method=method, model=llama, data=rows[2:])
    for name in ("loss", "records", "margin" if method == "kto" else "divergence"):
        assert together[f"b/{name}"] == approx(alone[name], rel=1e-4)
