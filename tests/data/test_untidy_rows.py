"""Rows as public datasets and other vendors' files have them."""

import json

import pytest

from burnish import InputError
from burnish.cli.check import _marked
from burnish.cli.score import run_score
from burnish.config.loading import load_config
from burnish.data.conversation import Conversation
from burnish.data.errors import RowError
from burnish.data.prompts import sequences_of
from burnish.rewards.extraction import final_number
from burnish.training.job import Job

from support import tiny
from support.chat_templates import real


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def part(kind, **more):
    return {"type": kind, **more}


Q, A, R, B = turn("user", "q"), turn("assistant", "a"), turn("user", "r"), turn("assistant", "b")


@pytest.fixture
def build(llama):
    def build(method, *rows, **keys):
        keys = {"reward": tiny.checksum} | keys if method == "grpo" else keys
        return Job(load_config({"model": llama, "method": method, "data": list(rows), **keys}))

    return build


def shown(job):
    """Trained tokens are in [[ ]], and a bar ends each turn."""
    marked = [_marked(sequence, job.template) for sequence in sequences_of(job.data[0])]
    return [text.removeprefix("<s>").replace("</s>", "|").removesuffix("[[the sampled completion]]") for text in marked]


OPENAI_PAIR = {"input": {"messages": [Q], "tools": []}, "preferred_output": [A], "non_preferred_output": [B]}
READ = {
    "openai pair": ("dpo", OPENAI_PAIR, ["u:q|a:[[a|]]", "u:q|a:[[b|]]"]),
    "openai pair's best": ("sft", OPENAI_PAIR, ["u:q|a:[[a|]]"]),
    "openai pair's prompt": ("grpo", OPENAI_PAIR, ["u:q|a:"]),
    "earlier turns": (
        "dpo",
        {"prompt": [Q, A], "chosen": [R, B], "rejected": [R, A]},
        ["u:q|a:a|u:r|a:[[b|]]", "u:q|a:a|u:r|a:[[a|]]"],
    ),
    "system only in the prompt": ("sft", {"prompt": [turn("system", "S"), Q], "chosen": [Q, A]}, ["s:S|u:q|a:[[a|]]"]),
    "repeated turns": ("sft", {"prompt": [Q, A, R], "chosen": [Q, A, R, B]}, ["u:q|a:a|u:r|a:[[b|]]"]),
    "label": ("sft", {"messages": [Q, A | {"label": False}, R, B]}, ["u:q|a:a|u:r|a:[[b|]]"]),
    "chatgpt": ("sft", {"conversations": [Q, {"from": "chatgpt", "value": "a"}]}, ["u:q|a:[[a|]]"]),
    "camel case": ("sft", {"systemPrompt": "S", "prompt": "q", "response": "a"}, ["s:S|u:q|a:[[a|]]"]),
    "short question": ("grpo", {"prompt": "Solve 2+2. Box it.", "question": "2+2"}, ["u:Solve 2+2. Box it.|a:"]),
    "transcript": ("sft", {"prompt": "\n\nHuman: q\n\nAssistant:", "response": " a"}, ["u:q|a:[[a|]]"]),
}


@pytest.mark.parametrize(("method", "row", "expected"), READ.values(), ids=READ)
def test_a_row_is_read_whole(build, method, row, expected):
    assert shown(build(method, row)) == expected


@pytest.mark.parametrize("thought", [part("thinking", thinking="hm", signature="x"), part("reasoning", text="hm")])
def test_content_blocks_read_like_openais_messages(build, thought):
    schema = {"type": "object", "properties": {"port": {"type": "string"}}}
    blocks = [
        turn("user", [part("text", text="q")]),
        turn("assistant", [part("text", text="Wait."), part("tool_use", id="c", name="tide", input={"port": "Brest"})]),
        turn("user", [part("tool_result", tool_use_id="c", content=[part("text", text="4 m")])]),
        turn("assistant", [thought, part("text", text="a")]),
    ]
    call = {"id": "c", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
    messages = [Q, turn("assistant", "Wait.", tool_calls=[call]), turn("tool", "4 m"), A | {"reasoning_content": "hm"}]
    [text] = shown(build("sft", {"messages": blocks, "tools": [{"name": "tide", "input_schema": schema}]}))
    assert [text] == shown(build("sft", {"messages": messages, "tools": [{"name": "tide", "parameters": schema}]}))
    assert all(said in text for said in ("Brest", "4 m", "<think>\nhm"))


REFUSED = {
    "image with an empty text": (
        {"messages": [turn("user", [part("image", text=""), part("text", text="q")]), A]},
        "type 'image'",
    ),
    "image beside a text": ({"messages": [turn("user", [{"text": "q", "image": "a.png"}]), A]}, "type 'image'"),
    "object as the reply": ({"prompt": "q", "output": {"text": ["a"]}}, r"found \{'text': \['a'\]\}. A data.layout"),
    "call beside no text": ({"prompt": "q", "output": "", "tool_calls": [{"name": "f"}]}, "'tool_calls' is a call"),
    "text without its instruction": ({"text": "a", "instruction": "q"}, "set columns.answer=text"),
    "tool that is only a name": ({"messages": [Q, A], "tools": [{"function": "f"}]}, "JSON function definitions"),
}


@pytest.mark.parametrize(("row", "message"), REFUSED.values(), ids=REFUSED)
def test_a_row_that_cannot_be_read_whole_is_refused(build, row, message):
    with pytest.raises(InputError, match=message):
        build("sft", row)


@pytest.mark.parametrize("parameters", [[{"name": "port"}], {"port": {"type": "str"}}, '{"properties": {"port": {}}}'])
def test_a_tools_parameters_need_not_be_a_schema(build, parameters):
    row = {"messages": [Q, A], "tools": [{"name": "tide", "parameters": parameters}]}
    assert "port" in shown(build("sft", row))[0]
    with pytest.raises(RowError, match="does not write a tool's definition"):
        real("gemma4").prompt_ids(Conversation([Q], [{"function": row["tools"][0] | {"description": "d"}}]))


def test_a_tables_input_may_be_an_empty_list(build, tmp_path):
    (tmp_path / "rows.csv").write_text("instruction,input,history,output\nSort,[],[],a\n")
    assert shown(build("sft", data=tmp_path / "rows.csv")) == ["u:Sort\n\n[]|a:[[a|]]"]


@pytest.mark.parametrize("name", ["held_out", "hold-out", "heldOut", "sums.validate", "devtest"])
def test_a_held_out_file_is_not_trained_on(build, tmp_path, name):
    for own in ("sums", name):
        tiny.write_jsonl(tmp_path / f"{own}.jsonl", [{"prompt": "q", "completion": own}])
    assert len(build("sft", data=tmp_path).data) == 1


def test_a_question_that_opens_a_chat_overlaps_with_it(build, capsys):
    build(
        "sft",
        {"messages": [Q, A, R, B]},
        {"messages": [R, B]},
        eval_data=[{"messages": m} for m in ([Q, B], [R, A, Q, B])],
    )
    assert "2 of the 2 rows of eval_data" in capsys.readouterr().err


def test_a_users_reasoning_is_accounted_for(build):
    assert "a message's reasoning" in build("sft", {"messages": [Q | {"reasoning": "x"}, A]}).data.parts[0].fates


@pytest.mark.parametrize("row", [{"messages": [Q, A]}, {"prompt": "q", "completion": "a"}])
def test_an_undesirable_reply_is_no_gold_answer(build, row):
    data = build("grpo", row | {"label": True}, row | {"label": False}).data
    assert [prompt.columns.get("answer") for prompt in data] == ["a", None]


def test_several_gold_answers_are_named_as_the_reason(build):
    with pytest.raises(InputError, match="a list or an object in place of one gold answer"):
        build("grpo", {"question": "q", "answer": ["7", "seven"]}, reward="number")


SCORED = {
    "chat beside its problem": ("number", {"problem": "q", "messages": [Q, turn("assistant", "7")]}),
    "no prompt": ("number", {"completion": "7", "system": "S"}),
    "reasoning": ("think_answer", {"messages": [Q, turn("assistant", "<answer>7</answer>", reasoning_content="hm")]}),
    "true": ("boxed", {"completion": r"\boxed{True}", "answer": True}),
}


@pytest.mark.parametrize(("rule", "row"), SCORED.values(), ids=SCORED)
def test_a_right_completion_is_scored(tmp_path, capsys, rule, row):
    run_score(rule, tiny.write_jsonl(tmp_path / "rows.jsonl", [{"answer": "7"} | row]))
    assert json.loads(capsys.readouterr().out) == {"reward": 1}


@pytest.mark.parametrize("text", ["3, 4, 5", "3, 4, or 5", "x>5", "x< 5", "1 third", "It is 1 half."])
def test_a_fragment_is_no_number(text):
    assert final_number(text) is None


@pytest.mark.parametrize("text", ["<b>5</b>", "<answer>5</answer>", "5 third graders", "In 2020, 5 were left"])
def test_what_only_looks_like_a_fragment_is_a_number(text):
    assert final_number(text).value == 5
