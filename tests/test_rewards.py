import asyncio
import math
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing

import pytest

from burnish import InputError
from burnish.config.rewards import RewardPart
from burnish.rewards.base import Answer
from burnish.rewards.mixture import Reward


def reward_of(*parts):
    return closing(Reward([RewardPart.model_validate(part) for part in parts]))


def answers(*texts, gold=None):
    return [Answer("question", text, [1], {"answer": gold}) for text in texts]


def totals(reward, batch):
    return [score.total for score in reward.score(batch)]


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("#### 1,250", "1250", 1),
        ("#### $1250.00", 1250, 1),
        ("#### 1250" + " And that took 3 steps." * 22, "so 5 + 5\n#### 1,250", 1),
        ("#### 12500", 1250, 0),
        ("#### -1250", 1250, 0),
        ("#### -$1,250", -1250.0, 1),
        ("", 1250, 0),
        ("#### Step 2\nSo it is 7.", 7, 1),
        ("First 7, then 9.", 7, 0),
        ("That is 16-3", 3, 1),
        ("x = \N{MINUS SIGN}3", "-3", 1),
        ("1,2,3", 3, 1),
        ("about .5", "1/2", 1),
        ("\\boxed{\\frac{3}{4}}", 0.75, 1),
        ("-\\frac{1}{2}", -0.5, 1),
        ("-\\frac{1}{2}", 0.5, 0),
        ("0.333333", "1/3", 1),
        ("0.33", "1/3", 0),
        ("1000000.5", "1000001.5", 0),
        ("100000001", 100000000, 0),
        ("0.00001", 1e-05, 1),
        ("1200000", "1.2E+06", 1),
        ("It is 0", 0, 1),
        ("1/0", 1, 0),
        ("9" * 5000, 9, 0),
        ("18", "She makes 9 * 2 = 18\nA: 18", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_number(text, gold, expected):
    with reward_of("number") as reward:
        assert totals(reward, answers(text, gold=gold)) == [expected]


def test_a_marker_and_missing_answers():
    with reward_of({"source": "number", "marker": "A:"}) as reward:
        scores = reward.score(answers("A: 5 of 7", "A: 6", "It is 5", gold=5))
    assert [(score.total, score.no_answer) for score in scores] == [(1, False), (0, False), (0, True)]


def test_boxed():
    cases = [
        ("\\boxed{\\frac{\\sqrt{2}}{2}}", "\\frac{1}{\\sqrt{2}}", 1),
        ("\\boxed{(x+1)^2}", "So we get \\boxed{x^2+2x+1}.", 1),
        ("\\boxed{x+2}", "x+1", 0),
        ("\\boxed{\\{1, 2\\}}", "\\{2, 1\\}", 1),
        ("\\boxed{3} no, \\boxed{72}", "48+24 = <<48+24=72>>72\n#### 72", 1),
        ("\\boxed{72} no, \\boxed{3", 72, 0),
        ("72", 72, 0),
        ("\\boxed{}", 0, 0),
    ]
    with reward_of("boxed") as reward:
        assert [totals(reward, answers(text, gold=gold))[0] for text, gold, _ in cases] == [case[2] for case in cases]


def test_think_answer():
    right = "<think>3 + 4</think>\n<answer> 7 </answer>"
    wrong = [
        right.replace("7", "8"),
        right + " Done",
        right * 2,
        "<answer>7</answer>",
        "</think><think><answer>7</answer>",
    ]
    with reward_of("think_answer") as reward:
        assert totals(reward, answers(right, *wrong, gold=7)) == [1, 0, 0, 0, 0, 0]


def halves():
    with reward_of("boxed") as reward:
        return totals(reward, answers("\\boxed{1/2}", "\\boxed{2^{-1}}", gold="0.5"))


def test_equivalence_works_in_the_main_thread_a_worker_thread_and_a_subprocess():
    with ThreadPoolExecutor() as threads, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        assert halves() == threads.submit(halves).result() == processes.submit(halves).result() == [1, 1]


def test_an_answer_that_cannot_be_verified_in_time_is_wrong():
    with reward_of({"source": "boxed", "timeout": 1}) as reward, ThreadPoolExecutor() as threads:
        batch = answers("\\boxed{9^{9^{9^{9}}}}", "\\boxed{2^2}", gold=4)
        assert threads.submit(totals, reward, batch).result(timeout=60) == [0, 1]


def spins(completions, **_):
    while "hang" in completions:
        pass
    time.sleep(0.3)  # the singles together outlast the limit: waiting for a turn does not count
    return [1.0] * len(completions)


def sleeps(completions, **_):
    time.sleep(600 if "hang" in completions else 0)
    return [1.0] * len(completions)


async def waits(completions, **_):
    await asyncio.sleep(600 if "hang" in completions else 0)
    return [1.0] * len(completions)


@pytest.mark.parametrize("function", [spins, sleeps, waits])
@pytest.mark.parametrize("threaded", [False, True])
def test_a_hung_function_fails_only_its_sample(function, threaded):
    with reward_of({"source": function, "timeout": 1}) as reward, ThreadPoolExecutor() as threads:
        call = (lambda batch: threads.submit(reward.score, batch).result()) if threaded else reward.score
        scores = call(answers("a", "hang", "b", "c", "d"))
        assert [score.total for score in scores] == [1, None, 1, 1, 1]
        assert "timeout of 1 s" in scores[1].error
        assert [score.total for score in call(answers("a", "b"))] == [1, 1]


def test_a_function_may_use_math_verifys_alarm():
    def verified(completions, **_):
        from math_verify import parse, verify

        return [float(verify(parse("0.5"), parse(text))) for text in completions]

    with reward_of(verified) as reward:
        assert totals(reward, answers("$\\frac{1}{2}$", "3")) == [1, 0]


def test_failures_are_never_zeros():
    def fragile(completions, **_):
        return [{"1": 1, "nan": math.nan, "inf": math.inf, "none": None, "text": "1"}[text] for text in completions]

    with reward_of(fragile) as reward:
        scores = reward.score(answers("1", "raises", "nan", "inf", "none", "text"))
    assert [score.total for score in scores] == [1, None, None, None, None, None]
    assert "KeyError" in scores[1].error
    assert "test_rewards.py" in scores[1].error


def test_a_weighted_sum_skips_a_part_that_does_not_apply():
    async def short(completions):
        return [None if "?" in text else float(len(text) < 3) for text in completions]

    with reward_of({"source": "number", "weight": 2}, {"source": short, "weight": 0.5}) as reward:
        scores = reward.score(answers("7", "it is 7", "7?", "8", gold=7))
    assert [score.total for score in scores] == [2.5, 2, 2, 0.5]
    assert scores[2].parts == {"number": 1, "short": None}


def test_the_wrong_number_of_scores_is_an_error():
    with reward_of(lambda **_: [1.0]) as reward, pytest.raises(InputError, match="1 scores for 2 completions"):
        reward.score(answers("a", "b"))


def test_functions_get_trls_arguments():
    seen = {}
    chat = [{"role": "user", "content": "hi"}]
    with reward_of(lambda **given: seen.update(given) or [0, 0]) as reward:
        reward.score([Answer("q", "plain", [4], {"level": 1}), Answer(chat, "reply", [5, 2], {"topic": "x"})])
    assert seen.pop("trainer_state").global_step == 0
    assert callable(seen.pop("log_metric")) and callable(seen.pop("log_extra"))
    assert seen == {
        "prompts": ["q", chat],
        "completions": ["plain", [{"role": "assistant", "content": "reply"}]],
        "completion_ids": [[4], [5, 2]],
        "level": [1, None],
        "topic": [None, "x"],
    }


def test_think_answer_takes_a_tag_that_the_prompt_opened():
    batch = [Answer("q", "hm</think><answer>7</answer>", [], {"answer": 7}, opening) for opening in ("<think>", "")]
    with reward_of("think_answer") as reward:
        assert totals(reward, batch) == [1, 0]


def test_one_hung_prompt_does_not_fail_the_next():
    with reward_of({"source": sleeps, "timeout": 0.2}) as reward:
        assert totals(reward, [*answers(*["hang"] * 9), Answer("other", "a", [], {})]) == [*[None] * 9, 1]


def test_a_batch_that_fails_only_as_a_batch_is_reported(capsys):
    with reward_of(lambda completions: [1 / (2 - len(completions))]) as reward:
        assert totals(reward, answers("a", "b")) == [1, 1]
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("gold", ["2,5", "1 250", "1.250,50", "#DIV/0!"])
def test_a_gold_number_that_could_be_misread_is_refused(gold):
    with reward_of("number") as reward, pytest.raises(InputError, match="not one clear number"):
        reward.check([("line 1", {"answer": "1,250."}), ("line 2", {"answer": gold})])
