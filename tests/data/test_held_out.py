"""Held-out rows are chosen by the user's own text."""

import re

import pytest

from burnish.config.loading import load_config
from burnish.data.prompts import sequences_of
from burnish.training.job import Job

from support import tiny

NUMBERS = range(200)


@pytest.fixture
def split(llama):
    """The numbers in the questions that are trained on, and in those that are held out."""

    def split(method, rows, **keys):
        keys |= {"reward": tiny.checksum} if method == "grpo" else {}
        job = Job(load_config({"model": llama, "method": method, "data": rows, "eval.split": 0.2, **keys}))
        texts = [
            [job.template.decode(sequences_of(record)[0].ids) for record in data] for data in (job.data, job.held_out)
        ]
        return [{int(re.search(r"Is (\d+)", text)[1]) for text in side} for side in texts]

    return split


def test_every_stage_holds_out_the_same_questions(split):
    chats = [
        {"messages": [{"role": "user", "content": f"Is {n} big?"}, {"role": "assistant", "content": "No"}]}
        for n in NUMBERS
    ]
    trained, held_out = split("sft", chats)
    assert 25 < len(held_out) < 55
    assert trained | held_out == set(NUMBERS)
    pairs = [{"prompt": f"Is {n}  big? ", "chosen": "No", "rejected": "Yes"} for n in reversed(NUMBERS)]
    assert split("dpo", pairs, system_prompt="Be brief.", seed=3)[1] == held_out
    fewer = [{"question": f"Is {n} big?"} for n in NUMBERS[:100]]
    assert split("grpo", fewer, chat_template="plain")[1] == {n for n in held_out if n < 100}


def test_a_question_under_two_system_prompts_stays_on_one_side(split):
    rows = [{"system": system, "question": f"Is {n} big?", "answer": "No"} for n in NUMBERS for system in "AB"]
    trained, held_out = split("sft", rows)
    assert held_out
    assert not trained & held_out


def test_chats_that_all_open_with_a_greeting_are_split_by_what_follows(split):
    rows = [{"messages": ["Hello", "Hello!", f"Is {n} big?", "No"]} for n in NUMBERS]
    assert 25 < len(split("sft", rows)[1]) < 55


def test_overlap_with_eval_data_is_reported(llama, capsys):
    rows = [{"question": f"Is {n} big?", "answer": "No"} for n in range(10)]
    others = [row | {"system": "Be brief.", "answer": "Yes"} for row in rows[5:]]
    Job(load_config({"model": llama, "method": "sft", "data": rows[:7], "eval_data": others}))
    assert "2 of the 5 rows of eval_data have a prompt that is also in data" in capsys.readouterr().err
