"""No part of a row is lost or changed without a word."""

import json
from random import Random

import pytest

from burnish import InputError
from burnish.cli.check import _marked
from burnish.config.loading import load_config
from burnish.data.prompts import sequences_of
from burnish.training.job import Job

from support import tiny


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


Q, A, R, B = turn("user", "q"), turn("assistant", "a"), turn("user", "r"), turn("assistant", "b")
TIDE = {"name": "tide", "description": "Its height", "parameters": {"type": "object", "properties": {}}}
PAIR = ["u:q|a:[[a|]]", "u:q|a:[[b|]]"]


@pytest.fixture
def build(llama):
    def build(method, rows, **keys):
        keys = {"reward": tiny.checksum} | keys if method == "grpo" else keys
        return Job(load_config({"model": llama, "method": method, "data": rows, **keys}))

    return build


def shown(job, index=0):
    """Trained tokens are in [[ ]], and a bar ends each turn."""
    marked = [_marked(sequence, job.template) for sequence in sequences_of(job.data[index])]
    return [text.removeprefix("<s>").replace("</s>", "|").removesuffix("[[the sampled completion]]") for text in marked]


SUPERVISED = {
    "dolly": (
        {"instruction": "When?", "context": "In 2000.", "response": "2000", "category": "closed_qa"},
        "u:When?\n\nIn 2000.|a:[[2000|]]",
    ),
    "orca": ({"system_prompt": "Be brief.", "question": "q", "response": "a"}, "s:Be brief.|u:q|a:[[a|]]"),
    "input": ({"prompt": "Translate", "input": "le chat", "output": "a"}, "u:Translate\n\nle chat|a:[[a|]]"),
    "instruction": ({"instruction": "Translate", "question": "Hi", "answer": "a"}, "u:Translate\n\nHi|a:[[a|]]"),
    "passage": ({"passage": "It is so.", "question": "q", "answer": "a"}, "u:It is so.\n\nq|a:[[a|]]"),
    "weight": ({"messages": [Q, A | {"weight": 0}, R, B | {"weight": 1}]}, "u:q|a:a|u:r|a:[[b|]]"),
    "loss": ({"messages": [Q, A, R, B | {"loss": False}, Q, A]}, "u:q|a:[[a|]]u:r|a:b|u:q|a:[[a|]]"),
    "mask": ({"input_ids": [1, 259, 259, 2], "completion_mask": [0, 0, 1, 1]}, "ab[[ab|]]"),
    "padding": ({"input_ids": [1, 259, 2, 0], "attention_mask": [1, 1, 1, 0]}, "[[ab|]]"),
    "prefill": ({"prompt": [Q, turn("assistant", "It is ")], "completion": "so"}, "u:q|a:It is [[so|]]"),
    "paddlenlp": (
        {"src": ["France?", "Japan?"], "tgt": ["Paris", "Tokyo"], "context": {"system": "Be brief."}},
        "s:Be brief.|u:France?|a:[[Paris|]]u:Japan?|a:[[Tokyo|]]",
    ),
    "colossalchat": ({"messages": [{"from": "user", "content": "q"}, {"from": "assistant", "content": "a"}]}, PAIR[0]),
    "json as text": (
        {"prompt": "q", "completion": '{"from": "bot", "value": 3}'},
        'u:q|a:[[{"from": "bot", "value": 3}|]]',
    ),
    "class 1": ({"prompt": "q", "completion": "a", "label": 1}, PAIR[0]),
    "other columns": ({"prompt": "q", "completion": "a", "source": "web", "id": 7, "images": []}, PAIR[0]),
}


@pytest.mark.parametrize("name", SUPERVISED)
def test_a_supervised_row_is_trained_as_written(build, name):
    row, expected = SUPERVISED[name]
    assert shown(build("sft", [row])) == [expected]


RANKED = {
    "context": ({"context": "q", "chosen": "a", "rejected": "b"}, PAIR),
    "ms-swift": ({"messages": [Q, A], "rejected_response": "b"}, PAIR),
    "ms-swift's query": ({"query": "q", "response": "a", "rejected_response": "b"}, PAIR),
    "colossalchat": (
        {"context": [{"from": "user", "content": "q"}]}
        | {"chosen": [{"from": "assistant", "content": "a"}], "rejected": [{"from": "assistant", "content": "b"}]},
        PAIR,
    ),
    "paddlenlp": (
        {"src": ["r", "q"], "tgt": ["c"], "response": ["a", "b"], "sort": [1, 0]},
        [f"u:r|a:c|{side}" for side in PAIR],
    ),
    "hh-rlhf": ({"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"}, PAIR),
    "system": (
        {"system_prompt": "s", "question": "q", "chosen": "a", "rejected": "b"},
        [f"s:s|{side}" for side in PAIR],
    ),
    "masks": (
        {"chosen_input_ids": [1, 259, 259, 2, 0], "chosen_loss_mask": [0, 0, 1, 1, 0]}
        | {"rejected_input_ids": [1, 259, 2, 0, 0], "rejected_loss_mask": [0, 0, 1, 0, 0]},
        ["ab[[ab|]]<pad>", "ab[[|]]<pad><pad>"],
    ),
}


@pytest.mark.parametrize("name", RANKED)
def test_a_ranked_row_is_trained_as_written(build, name):
    row, expected = RANKED[name]
    job = build("dpo", [row])
    assert shown(job) == expected
    assert job.data[0][0].score > job.data[0][1].score


@pytest.mark.parametrize("name", sorted(RANKED.keys() - {"masks"}))
def test_every_ranked_format_gives_rl_its_prompt_and_sft_its_better_reply(build, name):
    row, (better, _) = RANKED[name]
    assert shown(build("grpo", [row])) == [better.removesuffix("[[a|]]")]
    assert shown(build("sft", [row]))[0].replace("[[c|]]", "c|") == better


@pytest.mark.parametrize(
    ("method", "row", "words", "fix"),
    [
        ("sft", {"messages": [Q, A], "images": ["cat.png"]}, "'images' holds images", "images"),
        ("grpo", {"problem": "q", "images": [{"path": "a.png", "bytes": None}]}, "'images' holds images", "images"),
        ("dpo", {"prompt": "q", "chosen": "a", "rejected": "b", "Image": "a.png"}, "'Image' holds images", "Image"),
        (
            "sft",
            {"messages": [turn("user", [{"type": "image"}, {"type": "text", "text": "q"}]), A]},
            "part of type 'image'",
            "image",
        ),
        ("sft", {"messages": [Q, A], "context": "It is so."}, "columns.context=context", "context"),
        ("sft", {"prompt": "q", "completion": "a", "weight": 0.5}, "only 0 and 1", "weight"),
        ("sft", {"messages": [Q, A | {"weight": 2}]}, "weight of 0 or 1", "weight"),
        ("sft", {"prompt": "q", "completion": "a", "loss_mask": [0, 1]}, "masks tokens", "loss_mask"),
        ("sft", {"prompt": "q", "completion": "a", "tool_calls": [{"name": "f"}]}, "is a call", "tool_calls"),
        ("sft", {"prompt": "q", "completion": "a", "label": 0}, "may be a class", "label"),
    ],
)
def test_a_field_that_would_change_training_stops_the_run_and_the_fix_works(build, method, row, words, fix):
    with pytest.raises(InputError, match=words) as caught:
        build(method, [row])
    assert f"columns.ignore=[{fix}]" in str(caught.value)
    assert shown(build(method, [row], columns={"ignore": [fix]}))[0].startswith("u:q|a:")


def test_a_named_context_joins_a_chat(build):
    job = build("sft", [{"messages": [Q, A], "notes": "It is so."}], columns={"context": "notes"})
    assert shown(job) == ["u:It is so.\n\nq|a:[[a|]]"]


def test_named_passages_join_a_question(build):
    row = {"question": "q", "passages": [["Title", "It is so."], ["Other"]], "gold": "a"}
    job = build("sft", [row], columns={"context": "passages"})
    assert shown(job) == ["u:Title\n\nIt is so.\n\nOther\n\nq|a:[[a|]]"]


def test_a_list_of_different_replies_is_refused(build):
    with pytest.raises(InputError, match="only one can be trained"):
        build("sft", [{"prompt": "q", "completion": ["Rome", "Oslo"]}])


@pytest.mark.parametrize("verdict", [{"kto_tag": False}, {"label": False}, {"weight": 0}])
def test_an_undesirable_reply_is_not_trained(build, verdict):
    job = build("sft", [{"messages": [Q, B]} | verdict, {"messages": [Q, A]}])
    assert (len(job.data), job.data.dropped.total(), shown(job)) == (1, 1, PAIR[:1])


def test_openais_older_calls_are_trained_with_their_definitions(build):
    call = {"function_call": {"name": "tide", "arguments": '{"port": "Brest"}'}}
    messages = [Q, turn("assistant", "Let me look.") | call, turn("function", "4 m", name="tide"), A]
    [text] = shown(build("sft", [{"functions": [TIDE], "messages": messages}]))
    prompt, first, *_ = text.split("[[")
    assert "Its height" in prompt
    assert first.startswith("Let me look.")
    assert '{"name": "tide", "arguments": {"port": "Brest"}}' in first.split("]]")[0]


@pytest.mark.parametrize(("caller", "result"), [("function_call", "observation"), ("tool_call", "tool_response")])
def test_calls_in_a_row_are_one_turn(build, caller, result):
    calls = [{"from": caller, "value": json.dumps({"name": name, "arguments": {}})} for name in ("ebb", "flow")]
    turns = [{"from": "human", "value": "q"}, *calls, {"from": result, "value": "4 m"}, {"from": "gpt", "value": "a"}]
    [text] = shown(build("sft", [{"conversations": turns}]))
    first, second = (part.split("]]")[0] for part in text.split("[[")[1:])
    assert (first.count("|"), second) == (1, "a|")
    assert first.index("ebb") < first.index("flow")


def test_cut_rows_are_counted_with_the_tokens_that_they_lose(build, capsys):
    rows = [{"prompt": "q", "completion": "x" * size} for size in (2, 12, 22)] + [{"prompt": "q" * 30, "output": "a"}]
    build("sft", rows, max_length=17)  # the prompt takes 7 tokens
    said = capsys.readouterr().err
    assert "Dropped 1 of 4 rows" in said
    assert "Cut 2 of 3 rows at max_length, which loses 16 of their 39 trained tokens (41%)" in said


def test_a_long_pair_is_dropped_unless_it_is_to_be_cut(build):
    rows = [{"prompt": "q", "chosen": "a" + "x" * size, "rejected": "b"} for size in (1, 30)]
    assert dict(build("dpo", rows, max_length=16).data.dropped) == {"a length over max_length=16": 1}
    assert len(build("dpo", rows, max_length=16, overlong="cut").data) == 2


def test_check_shows_what_became_of_each_column(cli, llama, tmp_path):
    data = tiny.write_jsonl(tmp_path / "dolly.jsonl", [SUPERVISED["dolly"][0]])
    result = cli("check", {"model": llama, "method": "sft", "data": data})
    expected = [
        "instruction is the prompt",
        "context joins the prompt",
        "response is the reply",
        "category is not used",
    ]
    assert "\n".join(["# Columns", *expected]) in result.out
    assert "In dolly, context joins the prompt; unused columns: category." in result.err


def test_a_refused_column_names_its_line_and_exits_2(cli, llama, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"messages": [Q, A]}, {"messages": [Q, A], "images": ["a"]}])
    result = cli("train", {"model": llama, "method": "sft", "data": data, "output": "run"})
    assert result.code == 2
    assert "rows.jsonl, line 2: the column 'images'" in result.err


def test_other_columns_go_to_the_rewards(build):
    job = build("grpo", [{"question": "q", "answer": 3, "level": "hard"}])
    assert job.data[0].columns["level"] == "hard"
    assert job.data.parts[0].fates["level"] == ["goes to the rewards"]


def test_verls_ground_truth_wins_over_a_leftover_solution(cli, tmp_path):
    row = {"prompt": [Q], "solution": "Five sevens make 35.", "reward_model": {"ground_truth": "42"}}
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"completion": r"\boxed{42}"}])
    assert json.loads(cli("score", "boxed", data).out)["reward"] == 1


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [Q, turn("assistant", "4")]}, {"reward": 1}),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "5"}]}, {"reward": 0}),
        (
            {"chosen": "\n\nHuman: 2+2?\n\nAssistant: 4", "rejected": "\n\nHuman: 2+2?\n\nAssistant: 5"},
            {"reward": 1, "rewards": [1, 0]},
        ),
    ],
)
def test_score_takes_chats_and_transcripts(cli, tmp_path, row, expected):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [row | {"answer": 4}])
    assert json.loads(cli("score", "number", data).out).items() >= expected.items()


def test_a_row_whose_gold_answer_is_unreadable_is_dropped_and_many_are_refused(build, capsys):
    rows = [{"question": f"q{n}", "answer": "3:30" if n == 4 else str(n)} for n in range(10)]
    assert len(build("grpo", rows, reward="number").data) == 9
    assert "Dropped 1 of 10 rows" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"Of the 13 rows.*4 have"):
        build("grpo", [*rows, *rows[4:5] * 3], reward="number")


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("seed", range(3))
def test_no_text_of_a_row_vanishes_unannounced(build, capsys, method, seed):
    """Each column holds a word of its own, which is in the tokens, or else the column is named."""
    random = Random(seed)
    prompts = ["prompt", "question", "instruction", "query", "problem", "src"]
    extras = [*prompts, "input", "context", "passage", "system", "system_prompt", "category", "notes", "image", "text"]
    refused = 0
    for _ in range(25):
        replies = ["chosen", "rejected"] if method == "dpo" else [random.choice(["completion", "output", "answer"])]
        names = {random.choice(prompts), *replies, *random.sample(extras, random.randint(0, 4))}
        row = {name: f"{name} says {random.randrange(10**12)}" for name in random.sample(sorted(names), len(names))}
        words = {name: text.split()[-1] for name, text in row.items()}
        if method == "sft" and random.random() < 0.3:
            row["messages"] = [Q, A]
        try:
            job = build(method, [row])
        except InputError as error:
            refused += 1
            assert any(f"columns.ignore=[{name}]" in str(error) for name in names), row
            continue
        tokens, said = "".join(shown(job)), capsys.readouterr().err
        for name, word in words.items():
            is_for_rewards = method == "grpo" and word in str(job.data[0].columns)
            is_prompt_part = name in ("input", "context", "passage", "system", "system_prompt", "instruction")
            assert word in tokens or (not is_prompt_part and (is_for_rewards or name in said)), (name, row)
    assert 0 < refused < 20
