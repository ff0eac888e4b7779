"""`burnish generate`, and `burnish chat` with tools."""

import json
from pathlib import Path

import pytest
import torch

from burnish.training import generation

from support import agents, tiny

SHORT = {"rollout.max_new_tokens": 5, "rollout.group_size": 2, "precision": "fp32"}
ROWS = [{"id": n, "prompt": "Say " * (5 - n), "answer": n} for n in range(5)]
ADD = '''
def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Another.
    """
    return a + b
'''


@pytest.fixture
def keys(llama):
    Path("tools.py").write_text(ADD)
    return SHORT | {"model": llama, "data": tiny.write_jsonl(Path("rows.jsonl"), ROWS)}


def lines_of(done):
    assert done.code == 0, done.err
    return [json.loads(line) for line in done.out.split("\n")[:-1]]


def test_each_row_gives_its_lines_in_order_whatever_the_batches(cli, keys, monkeypatch):
    done = cli("generate", keys)
    lines = lines_of(done)
    texts = [line["completion"] for line in lines]
    assert lines == [ROWS[index // 2] | {"completion": text} for index, text in enumerate(texts)]
    assert len(set(texts)) == 10 and "cut off by rollout.max_new_tokens" in done.err and not Path("runs").exists()
    monkeypatch.setattr(generation, "_BATCH", 4)
    assert lines_of(cli("generate", keys)) == lines != lines_of(cli("generate", keys, "seed=7"))


def test_greedy_completions_are_transformers(cli, keys, llama):
    tokenizer, stock = tiny.make_tokenizer(), tiny.transformers.AutoModelForCausalLM.from_pretrained(llama)
    for line in lines_of(cli("generate", keys, "rollout.temperature=0", "rollout.group_size=1")):
        ids = tokenizer.encode(f"u:{line['prompt']}</s>a:")
        whole = stock.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)[0]
        assert line["completion"] == tokenizer.decode(whole[len(ids) :], skip_special_tokens=True)


def test_a_reward_is_added_a_failure_is_null_and_no_column_is_lost(cli, keys):
    Path("length.py").write_text(
        "def length(completions, id, **_):\n    return [len(c) / i for c, i in zip(completions, id)]"
    )
    tiny.write_jsonl(Path("rows.jsonl"), [row | {"completion": "old"} for row in ROWS])
    done = cli("generate", keys, "reward=length.py:length")
    lines = lines_of(done)
    assert all(line["reward"] is None and "ZeroDivisionError" in line["error"] for line in lines[:2])
    assert all(line["reward"] == pytest.approx(len(line["completion"]) / line["id"]) for line in lines[2:])
    assert {line["row/completion"] for line in lines} == {"old"} and "2 completions failed" in done.err


def test_a_training_config_and_a_run_give_what_decides_the_samples(cli, keys, grpo):
    config = {"method": "dpo", "dpo": {"beta": 0.5}, "system_prompt": "Be brief.", "eval": {"split": 0.5}}
    Path("job.json").write_text(json.dumps(config))
    assert cli("generate", "job.json", keys).out == cli("generate", keys, {"system_prompt": "Be brief."}).out != ""
    cli("train", grpo, {"steps": 1, "optim.lr": 0.1, "system_prompt": "Be brief."})
    lines = lines_of(cli("generate", "run"))
    assert len(lines) == 12 * 4 and all(0 <= line["reward"] < 1 for line in lines)
    named = {key: value for key, value in grpo.items() if key.startswith(("rollout", "data", "precision"))}
    unscored = lines_of(cli("generate", named, "model=run"))
    assert [line | {"reward": other["reward"]} for line, other in zip(unscored, lines, strict=True)] == lines


def test_keys_that_would_do_nothing_are_refused(cli, keys):
    Path("typo.json").write_text('{"rollout": {"temprature": 0}}')
    for extra, said in ((["optim.lr=1"], "generate takes no key 'optim.lr'"), (["typo.json"], "rollout.temperature")):
        done = cli("generate", *extra, keys)
        assert done.code == 2 and said in done.err


def test_with_tools_or_an_environment_it_plays_episodes(cli, keys, monkeypatch):
    assert all(line["reward"] >= 0 for line in lines_of(cli("generate", keys, f"env={agents.__file__}:Echo")))
    agents.say(monkeypatch, agents.call("add", '{"a": 2, "b": "3"}'), "5")
    long = {"max_length": 1024, "rollout.max_new_tokens": 99}
    line = lines_of(cli("generate", keys, long, "tools=tools.py:add"))[0]
    assert line.keys() == {*ROWS[0], "completion", "messages"} and line["completion"] == "5"
    assert [(m["role"], m["content"]) for m in line["messages"][1:]] == [
        ("assistant", ""),
        ("tool", "5"),
        ("assistant", "5"),
    ]


def test_chat_runs_tools_until_the_model_answers_or_its_turns_are_used(cli, keys, monkeypatch):
    called = agents.call("add", '{"a": 2, "b": 3}')
    agents.say(monkeypatch, called, agents.call("add", "{"), "Five", called)
    settings = {"tools": "tools.py:add", "max_length": 2048, "rollout.max_turns": 3}
    done = cli("chat", keys["model"], settings, stdin="Add\nAgain\n")
    assert done.out.count(called) == 1 + 3 and "\nFive\n" in done.out
    assert done.err.count("add gave: 5") == 4 and "malformed" in done.err and "rollout.max_turns=3" in done.err
