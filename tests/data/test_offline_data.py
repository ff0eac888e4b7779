import json
import re
from pathlib import Path

import numpy as np
import pytest

from burnish import InputError
from burnish.cli.check import _marked
from burnish.config.loading import load_config
from burnish.data import corpus
from burnish.data.template import Template
from burnish.training.batches import _batch
from burnish.training.job import Job

from support import tiny


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


Q, A, B = turn("user", "q"), turn("assistant", "a"), turn("assistant", "b")
CHAT = [Q, A, turn("user", "r"), B]


@pytest.fixture
def build(llama):
    return lambda method, data, **keys: Job(load_config({"model": llama, "method": method, "data": data, **keys}))


def shown(job, index=0):
    return [_marked(sequence, job.template) for sequence in job.data[index]]


ONE_TURN = "<s>u:q</s>a:[[a</s>]]"
TWO_TURNS = "<s>u:q</s>a:[[a</s>]]u:r</s>a:[[b</s>]]"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "completion": "a"}, ONE_TURN),
        ({"Question": "q", "Answer": "a"}, ONE_TURN),
        ({"question": "q", "answer": 0}, "<s>u:q</s>a:[[0</s>]]"),
        ({"instruction": "q", "input": "", "output": "a"}, ONE_TURN),
        ({"instruction": "q", "instances": [{"input": "x", "output": "a"}]}, "<s>u:q\n\nx</s>a:[[a</s>]]"),
        ({"instruction": "r", "output": "b", "history": [["q", "a"]]}, "<s>u:q</s>a:a</s>u:r</s>a:[[b</s>]]"),
        ({"prompt": CHAT[:3], "completion": [B]}, "<s>u:q</s>a:a</s>u:r</s>a:[[b</s>]]"),
        ({"messages": CHAT}, TWO_TURNS),
        ({"prompt": "q", "messages": [*CHAT, Q]}, TWO_TURNS),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, ONE_TURN),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, ONE_TURN),
        ({"prompt": "q", "completion": "x</s>y"}, "<s>u:q</s>a:[[x</s>y</s>]]"),
        ({"question": "q", "answer": ["a"]}, ONE_TURN),
        ({"problem": "q", "solution": "a", "answer": "1"}, ONE_TURN),
        ({"problem": "q", "answer": "1", "messages": CHAT}, TWO_TURNS),
        ({"prompt": "q", "completion": '{"from": "Rome"}'}, '<s>u:q</s>a:[[{"from": "Rome"}</s>]]'),
        ({"text": "hi"}, "<s>[[hi</s>]]"),
        ({"input_ids": [1, 259, 259, 2], "labels": [1, -100, 259, 2]}, "<s>ab[[ab</s>]]"),
    ],
)
def test_supervised_layouts(build, row, expected):
    assert shown(build("sft", [row])) == [expected]


TURNS = "{% for m in messages %}{{ m.role[0] }}:"
OPENED = "u:q</s>a:<think>[[\n</think>\n\na</s>]]"
ASK = "{% if add_generation_prompt %}a:{% endif %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS + "{{ m.content }}</s>;{% endfor %}" + ASK, ["u:q</s>;a:[[a</s>]];u:r</s>;a:[[b</s>]]"]),
        # No stop token: one is added, and the turns no longer continue one another.
        (TURNS + "{{ m.content }};{% endfor %}" + ASK, ["u:q;a:[[a;</s>]]", "u:q;a:a;u:r;a:[[b;</s>]]"]),
        # Only the last reply keeps its reasoning.
        (
            TURNS + "{% if loop.last and m.role == 'assistant' %}(){% endif %}{{ m.content }}</s>{% endfor %}" + ASK,
            ["u:q</s>a:[[()a</s>]]", "u:q</s>a:a</s>u:r</s>a:[[()b</s>]]"],
        ),
        # The prompt opens a block that replies lack.
        (
            TURNS + "{{ m.content }}</s>{% endfor %}" + ASK.replace("a:", "a:<think>"),
            [OPENED, "u:q</s>a:a</s>u:r</s>a:<think>[[\n</think>\n\nb</s>]]"],
        ),
        ("plain", ["<s>User: q\n\nAssistant:[[ a</s>]]\n\nUser: r\n\nAssistant:[[ b</s>]]"]),
    ],
)
def test_templates_without_generation_markers_give_the_right_mask(build, template, expected):
    assert shown(build("sft", [{"messages": CHAT}], chat_template=template)) == expected


def test_a_template_that_omits_the_reply_is_an_error(build):
    with pytest.raises(InputError, match="does not write the reply"):
        build("sft", [{"prompt": "q", "completion": "z"}], chat_template="{{ messages[0].content }}" + ASK)


def test_every_method_has_the_same_prompt_ids_even_where_a_token_would_span_the_boundary(build):
    row = {"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c", "answer": 1}
    for template, methods in (("auto", ("sft", "dpo", "reward")), ("none", ("sft", "dpo"))):
        expected = build("grpo", [row], chat_template=template).data[0].ids.tolist()
        assert expected.count(tiny.BOS) == 1
        for method in methods:
            sequence = build(method, [row], chat_template=template).data[0][0]
            assert sequence.ids[~sequence.trained].tolist() == expected


TOOL_ROW = {
    "tools": json.dumps([{"name": "add", "parameters": {}}]),
    "conversations": [
        {"from": "human", "value": "q"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
        {"from": "observation", "value": "2"},
        {"from": "gpt", "value": "a"},
    ],
}


def test_tools_stay_in_the_text_when_the_template_ignores_them(build, capsys):
    [text] = shown(build("sft", [TOOL_ROW]))
    assert '{"name": "add", "parameters": {}}</s>u:q' in text
    assert text.endswith(
        'a:[[<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call></s>]]'
        "u:<tool_response>\n2\n</tool_response></s>a:[[a</s>]]"
    )
    assert capsys.readouterr().err.count("leaves tools out") == 1


def test_a_template_that_knows_tools_renders_them_itself(build):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    template = "{{ tools | tojson }}" + TURNS + "{{ m.content }}" + calls + "</s>{% endfor %}" + ASK
    [text] = shown(build("sft", [TOOL_ROW], chat_template=template))
    assert text.endswith('u:q</s>a:[[add {"x": 1}</s>]]t:2</s>a:[[a</s>]]')


def test_over_long_rows_keep_their_reply_tokens_or_are_counted(build):
    rows = [{"prompt": "q" * 34, "completion": "wxyz"}, {"prompt": "q", "completion": "a"}]  # 40 + 5 tokens, and short
    assert shown(build("sft", rows, max_length=43))[0].endswith("a:[[wxy]]")
    assert build("sft", rows, max_length=32).data.dropped == {"a prompt that fills max_length=32": 1}
    assert build("sft", rows, max_length=43, overlong="drop").data.dropped == {"a length over max_length=43": 1}
    with pytest.raises(InputError, match="No usable row"):
        build("sft", rows[:1], max_length=32)


def test_unusable_supervised_rows_are_counted_by_reason(build):
    rows = [{"messages": CHAT, "label": True}, {"messages": CHAT, "Label": "FALSE"}, {"messages": [Q]}]
    job = build("sft", [*rows, {"prompt": "q", "completion": " "}, {"input_ids": [5, 6], "labels": [-100, -100]}])
    assert (len(job.data), sorted(job.data.dropped.values())) == (1, [1, 1, 2])


PKU = {"prompt": "q", "response_0": "b", "response_1": "a", "better_response_id": 1, "safer_response_id": 1}
PKU |= {"is_response_0_safe": False, "is_response_1_safe": True}
HH = "\n\nHuman: q\n\nAssistant:"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"chosen": json.dumps([Q, A]), "rejected": json.dumps([Q, B])},
        {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": B},
        {"chosen": f"{HH} a", "rejected": f"{HH} b"},
        {"prompt": HH, "chosen": " a", "rejected": " b"},
        PKU,
        {name: str(value) for name, value in PKU.items()},
        {"query": "q", "responses": ["b", "a"], "scores": [-1, 0.5]},
        {"query": "q", "responses": '["b", "a"]', "ranks": "[2, 1]"},
    ],
)
@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_preference_layouts(build, method, row):
    job = build(method, [row])
    by_score = sorted(zip((s.score for s in job.data[0]), shown(job), strict=True), reverse=True)
    assert [text for _, text in by_score] == [ONE_TURN, "<s>u:q</s>a:[[b</s>]]"]


def test_pairs_without_a_prompt_start_where_they_differ(build):
    assert shown(build("dpo", [{"chosen": "It is red", "rejected": "It is"}])) == [
        "<s>It is[[ red</s>]]",
        "<s>It is[[</s>]]",
    ]
    row = {"chosen_input_ids": [1, 259, 259, 2], "rejected_input_ids": [1, 259, 2]}
    assert shown(build("dpo", [row])) == ["<s>ab[[ab</s>]]", "<s>ab[[</s>]]"]
    row = {"chosen": f"{HH} a{HH}", "rejected": f"{HH} a{HH} b{HH} c"}  # an empty reply, and one that rambles on
    assert [text.split("a:[[")[1] for text in shown(build("dpo", [row]))] == ["</s>]]", f"b{HH} c</s>]]"]


def test_a_cost_model_ranks_the_less_safe_answer_higher(build):
    group = build("reward", [PKU], reward_model={"kind": "cost"}).data[0]
    assert [(sequence.score, bool(sequence.attached["unsafe"])) for sequence in group] == [(1, True), (0, False)]
    with pytest.raises(InputError, match="is_response_0_safe"):
        build("reward", [{"prompt": "q", "chosen": "a", "rejected": "b"}], reward_model={"kind": "cost"})


def test_cut_pairs_keep_one_prompt_and_useless_pairs_are_counted(build):
    prompt = "q" * 14  # 20 tokens
    rows = [
        {"prompt": prompt, "chosen": "x", "rejected": "y" * 29},
        {"prompt": prompt, "chosen": "y" * 20 + "1", "rejected": "y" * 20 + "2"},
        {"prompt": prompt, "chosen": "x", "rejected": "x"},
        {"prompt": prompt, "responses": ["x", "y"], "scores": [1, 1]},
        {"chosen": [Q, A], "rejected": [turn("user", "other"), A]},
    ]
    job = build("dpo", rows, max_length=32, overlong="cut")
    chosen, rejected = job.data[0]
    assert (len(chosen.ids), len(rejected.ids), len(job.data), len(job.data.dropped)) == (22, 32, 1, 4)
    assert chosen.ids[:20].tolist() == rejected.ids[:20].tolist()


def test_rrhf_takes_so_many_candidates(build):
    row = {"prompt": "q", "responses": list("wxyz"), "scores": [1, 3, 2, 4]}
    assert [sequence.score for sequence in build("rrhf", [row], rrhf={"candidates": 3}).data[0]] == [1, 3, 2]


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("sft", {"prompt": "q", "antwort": "a"}, "columns.answer=NAME"),
        ("sft", {"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "Do not shift them"),
        ("dpo", {"prompt": "q", "completion": "a"}, "no completions to compare"),
        ("dpo", PKU | {"better_response_id": 2}, "should be 0 or 1"),
        ("rrhf", {"prompt": "q", "responses": ["a", "b"], "scores": [1]}, "lists of one length"),
        ("pretrain", {"body": "q"}, "columns.text=NAME"),
    ],
)
def test_bad_rows_are_named(build, method, row, message):
    with pytest.raises(InputError, match=f"row 1: .*{re.escape(message)}"):
        build(method, [row])


def prompts_of(data):
    return [record[0].ids[~record[0].trained].tobytes() for record in data]


def test_a_split_keeps_each_prompt_on_one_side_across_sources_and_copies(build):
    rows = [{"prompt": f"q{n % 20}", "chosen": f"a{n}", "rejected": "b"} for n in range(60)]
    job = build("dpo", [{"path": rows[:40], "proportion": 2}, {"path": rows[40:]}], eval={"split": 0.25})
    assert not set(prompts_of(job.data)) & set(prompts_of(job.held_out))
    held = len(set(prompts_of(job.held_out)))
    assert 0 < held < 10 and (len(job.data), len(job.held_out)) == (5 * (20 - held), 3 * held)


def test_a_proportion_takes_whole_copies_and_a_drawn_rest(build):
    rows = [{"prompt": f"q{n}", "completion": "a"} for n in range(10)]
    counts = np.unique(prompts_of(build("sft", {"path": rows, "proportion": 1.3}).data), return_counts=True)[1]
    assert sorted(counts) == [1] * 7 + [2] * 3


def targets(job):
    return job.template.decode(np.concatenate([r[0].ids[r[0].trained] for r in job.data]), special=True)


def test_every_token_of_a_corpus_is_a_target_once(build, monkeypatch):
    monkeypatch.setattr(corpus, "_BLOCK", 30)
    text = "".join(f"line {n} é\n" for n in range(40))
    Path("books").mkdir()
    Path("books/a.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    tiny.write_jsonl(
        Path("books/b.jsonl"), [{"text": "x" * 14}, {"text": ""}, {"input_ids": [1, 259, 2], "labels": [1, -100, 2]}]
    )
    job = build("pretrain", "books", max_length=16)
    assert targets(job) == f"{text}</s>{'x' * 14}</s></s>"
    assert max(len(record[0].ids) for record in job.data) == job.plan.longest == 16
    assert job.data.dropped == {"an empty text": 1}


def test_a_corpus_is_tokenised_once_and_again_when_it_changes(build, monkeypatch):
    Path("a.txt").write_text("first")
    build("pretrain", "a.txt")
    with monkeypatch.context() as patch:
        patch.setattr(Template, "encode", None)
        job = build("pretrain", "a.txt", max_length=4)
    assert isinstance(job.data.parts[0].records.tokens.base.base, np.memmap)
    assert targets(job) == "first</s>"
    Path("a.txt").write_text("other")
    assert targets(build("pretrain", "a.txt")) == "other</s>"
    for file in Path("cache").rglob("records"):
        file.write_bytes(b"")
    assert targets(build("pretrain", "a.txt")) == "other</s>"


def test_a_title_is_not_a_split_and_an_unlabelled_piece_is_passed_over(build):
    Path("books").mkdir()
    for title in ("the-train-robbery", "a-test-of-time"):
        Path(f"books/{title}.txt").write_text("x")
    assert len(build("pretrain", "books").data) == 2
    job = build("pretrain", [{"input_ids": [5] * 12, "labels": [-100] * 10 + [5, 5]}], max_length=8)
    assert [len(_batch(job.data, [index]).groups) for index in range(2)] == [0, 1]


def test_pairs_whose_inferred_prompts_overlap_stay_on_one_side(build):
    answers = (("The cat", "The dog"), ("Yes", "No"))
    rows = [{"chosen": f"Q{n}? {a}", "rejected": f"Q{n}? {b}"} for n in range(10) for a, b in answers]
    job = build("dpo", rows, eval={"split": 0.5})
    assert not {key[:12] for key in prompts_of(job.data)} & {key[:12] for key in prompts_of(job.held_out)}


IDS = {"input_ids": [1, 259, 2]}


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"prompt": "q", "output": "x", "body": "hi"}, {"text": "body"}, "<s>[[hi</s>]]"),
        ({"messages": CHAT, "body": "hi", **IDS}, {"text": "body"}, "<s>[[hi</s>]]"),
        ({"prompt": "q", "output": "x", "good": "a"}, {"chosen": "good"}, ONE_TURN),
        ({"prompt": "q", "output": "x", "good": "a", **IDS}, {"answer": "good"}, ONE_TURN),
        ({"messages": CHAT, "ask": "q", "output": "a"}, {"prompt": "ask"}, ONE_TURN),
        ({"messages": CHAT, "talk": [Q, A]}, {"prompt": "talk"}, ONE_TURN),
        ({"messages": CHAT, "ask": "q"}, {"prompt": "ask"}, TWO_TURNS),
    ],
)
def test_named_columns_win_in_sft(build, row, columns, expected):
    assert shown(build("sft", [row], columns=columns)) == [expected]


def test_a_named_text_wins_in_pretraining(build):
    rows = [{"body": "hi", **IDS}, {"body": None, "content": "x"}]
    assert targets(build("pretrain", rows, columns={"text": "body"})) == "hi</s>"


@pytest.mark.parametrize(
    ("other", "columns"),
    [
        ({"chosen": "x", "rejected": "y"}, {"responses": "all", "scores": "marks"}),
        ({"response_0": "x", "response_1": "y", "better_response_id": 1}, {"chosen": "good", "rejected": "bad"}),
        ({"chosen_ids": [5, 6], "rejected_ids": [5, 7]}, {"chosen": "good", "rejected": "bad"}),
    ],
)
def test_named_columns_win_in_rankings(build, other, columns):
    row = {"prompt": "q", "good": "a", "bad": "b", "all": ["a", "b"], "marks": [1, 0], **other}
    assert shown(build("dpo", [row], columns=columns)) == [ONE_TURN, "<s>u:q</s>a:[[b</s>]]"]


def test_half_a_named_pair_is_refused(build):
    row = {"prompt": "q", "response_0": "x", "response_1": "y", "better_response_id": 1}
    with pytest.raises(InputError, match=r"columns\.rejected=NAME"):
        build("dpo", [row], columns={"chosen": "response_0"})
