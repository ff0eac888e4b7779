import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from burnish import InputError
from burnish.rewards.base import Completion

from support.scoring import answers, reward_of, totals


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
        reward.score([Completion("q", "plain", [4], {"level": 1}), Completion(chat, "reply", [5, 2], {"topic": "x"})])
    assert seen.pop("trainer_state").global_step == 0
    assert callable(seen.pop("log_metric")) and callable(seen.pop("log_extra"))
    assert seen == {
        "prompts": ["q", chat],
        "completions": ["plain", [{"role": "assistant", "content": "reply"}]],
        "completion_ids": [[4], [5, 2]],
        "level": [1, None],
        "topic": [None, "x"],
    }


def test_one_hung_prompt_does_not_fail_the_next():
    with reward_of({"source": sleeps, "timeout": 0.2}) as reward:
        assert totals(reward, [*answers(*["hang"] * 9), Completion("other", "a", [], {})]) == [*[None] * 9, 1]


def test_a_batch_that_fails_only_as_a_batch_is_reported(capsys):
    with reward_of(lambda completions: [1 / (2 - len(completions))]) as reward:
        assert totals(reward, answers("a", "b")) == [1, 1]
    assert "ZeroDivisionError" in capsys.readouterr().err
