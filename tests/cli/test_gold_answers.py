"""The rules on files, through the commands."""

import json
from pathlib import Path

import pytest

# As a spreadsheet saves them: each gold answer, its value if it has one, and a fragment of it.
TABLE = [
    ("1 1/2", "1.5", "1/2"),
    ("007", "7", "0"),
    ('"1,000"', "1000", "000"),
    ("50%", "0.5", "5"),
    ("$5.00", "5", "0"),
    ("1.5 million", "1500000", "1.5"),
    ("2^10", "1024", "10"),
    ("1.000", "1", "1000"),
    ("\N{EN DASH}5", "-5", "5"),
    ("5 m2", "5", "2"),
    ("1.2E+03", "1200", "3"),
    ("2-Jan", None, "2"),
    ("1/2/2026", None, "2026"),
    ("3:30", None, "30"),
    ("(12)", None, "12"),
]


def score(cli, rule, name, lines):
    Path(name).write_text("\n".join(lines), encoding="utf-8")
    done = cli("score", rule, name)
    assert done.code == 0, done.err
    return [json.loads(line)["reward"] for line in done.out.splitlines()], done.err


def rows(*pairs):
    return [json.dumps({"prompt": "q", "completion": text, "answer": gold}) for text, gold in pairs]


def test_a_gold_answer_in_a_table_is_read_whole_or_not_used(cli):
    lines = [f"q,{gold},{text}" for gold, value, fragment in TABLE for text in (value or fragment, fragment)]
    rewards, _ = score(cli, "number", "gold.csv", ["question,answer,completion", *lines])
    assert rewards == [reward for _, value, _ in TABLE for reward in ((1, 0) if value else (None, None))]


def test_a_table_with_decimal_commas(cli):
    lines = ["question;answer;completion", "a;2,5;2.5", "b;2,5;5", "c;1.200,5;1200.5", "d;1.200;1.2"]
    rewards, messages = score(cli, "number", "gold.csv", lines)
    assert rewards == [1, 0, 1, None]
    assert "line 5" in messages and "may mean 1200 or 1.2" in messages


def test_number_takes_no_fragment_of_a_completion(cli):
    area, time = "The area is 12 m^2.", "It takes 2 1/2 hours."
    lines = rows((r"So it is \boxed{64\,000}.", "64000"), (area, "12"), (time, "2.5"), (area, "2"), (time, "0.5"))
    assert score(cli, "number", "rows.jsonl", lines)[0] == [1, 1, 1, 0, 0]


def test_a_check_that_runs_out_of_time_scores_0_and_is_counted(cli):
    lines = rows((r"\boxed{9^{9^{9^{9}}}}", "5"), (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}"))
    rewards, messages = score(cli, "{source: boxed, timeout: 2}", "rows.jsonl", lines)
    assert rewards == [0, 1]
    assert "1 completion" in messages and "in time" in messages


@pytest.mark.parametrize(("odd", "code", "message"), [(1, 0, "not one clear number"), (4, 2, "4 have a gold answer")])
def test_a_run_drops_a_few_unreadable_gold_answers_and_refuses_many(cli, grpo, odd, code, message):
    lines = [f"Question {n}?;{'3:30' if n < odd else f'{n},5'}" for n in range(10)]
    Path("gold.csv").write_text("\n".join(["question;answer", *lines]))
    keys = {key: value for key, value in grpo.items() if key != "reward"} | {"data": "gold.csv", "steps": 1}
    done = cli("train", keys, *(["reward=number"] if code else []))
    assert done.code == code and message in done.err + done.out and "line 2" in done.err + done.out
