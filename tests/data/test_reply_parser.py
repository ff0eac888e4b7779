"""Sampled tokens to messages."""

import random

import pytest

from burnish.data.call_arguments import cast_arguments
from burnish.data.reply_parser import ReplyParser, grammar_of

from support.chat_templates import TOOLS, call, real, turn
from support.chats import Chat, spelled, written

FAMILIES = [
    *("qwen3", "qwen3_coder", "glm4moe", "llama3_1", "gptoss", "gemma4", "smollm2"),
    *("mistral_large_4", "lfm2_2_5", "olmo3_instruct"),
]
ARGUMENTS = {
    **{"code": '  if a < b:\n    print("é", {"k": 1})', "digits": "007", "count": 3, "share": 0.5},
    **{"flag": False, "items": [1, 2], "table": {"k": True}},
}
TYPES = ("string", "string", "integer", "number", "boolean", "array", "object")
_PROPERTIES = {name: {"type": kind, "description": name} for name, kind in zip(ARGUMENTS, TYPES, strict=True)}
TYPED = [{**TOOLS[0], "function": TOOLS[0]["function"] | {"parameters": {"type": "object", "properties": _PROPERTIES}}}]


def hermes(x):
    return f'<tool_call>{{"name": "add", "arguments": {{"x": {x}}}}}</tool_call>'


def arguments_of(reply):
    return [called["function"]["arguments"] for called in reply.message.get("tool_calls", ())]


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_come_back_with_their_types(name):
    message = turn("assistant", "", tool_calls=[{"function": {"name": "add", "arguments": ARGUMENTS}}])
    chat = Chat(real(name), TYPED)
    [found] = arguments_of(chat.say(written(chat.template, [*chat.messages, message], TYPED)))
    assert {key: (type(v), v) for key, v in found.items()} == {key: (type(v), v) for key, v in ARGUMENTS.items()}


@pytest.mark.parametrize(
    ("schema", "given", "cast"),
    [
        ({"type": "string"}, 12, "12"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer", "nullable": True}, "None", None),
        ({"type": ["integer", "string"]}, "3", "3"),
        ({"anyOf": [{"type": "array", "items": {"type": "number"}}, {"type": "null"}]}, '["1.5"]', [1.5]),
        ({}, "3", "3"),
    ],
)
def test_casts(schema, given, cast):
    found = cast_arguments("f", {"x": given}, [{"name": "f", "parameters": {"properties": {"x": schema}}}])["x"]
    assert (type(found), found) == (type(cast), cast)


@pytest.mark.parametrize(
    "bad",
    [
        "<tool_call>{add}</tool_call>",
        '<tool_call>{"name": "add", "argu',
        '<tool_call>{"name": "add", "x": "1"}</tool_call>',
        '<tool_call>{"name": "add", "arguments": [1]}</tool_call>',
        hermes(r'"\ud83d"'),
        hermes("[" * 5000),
        hermes('"a", "y": ' + "[" * 500 + "]" * 500),
    ],
    ids=range(7),
)
def test_a_malformed_call_is_reported_and_its_neighbours_are_kept(bad):
    reply = Chat(real("qwen3")).say(hermes('"a"'), bad, hermes('"b"'), "<|im_end|>")
    assert arguments_of(reply) == [{"x": "a"}, {"x": "b"}] and len(reply.errors) == 1
    assert reply.message["content"] == bad and len({called["id"] for called in reply.message["tool_calls"]}) == 2


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_off_is_never_made_with_less(name):
    template = real(name)
    ids = written(template, [turn("user", "?"), call("1+2")])
    found = [arguments_of(Chat(template).say(ids[:end])) for end in range(len(ids) + 1)]
    assert found[-1] and all(arguments in ([], [{"x": "1+2"}]) for arguments in found)


def test_what_only_looks_like_a_call_is_text():
    qwen, called = real("qwen3"), hermes('"a"')
    assert Chat(qwen).say(spelled(qwen, called)).message == turn("assistant", called)
    assert Chat(qwen, None).say(called).message == turn("assistant", called)
    for answer in ('{"name": "Ada", "age": 36}', 'Write {"name": "add", "parameters": {}}'):
        reply = Chat(real("llama3_1")).say(answer, "<|eot_id|>")
        assert (reply.message, reply.errors) == (turn("assistant", answer), ())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_reads_the_same_token_by_token(name):
    template, rng = real(name), random.Random(0)
    grammar = grammar_of(template)
    messages = [call("é"), turn("assistant", "It is  é. ", reasoning_content="Hm, é")]
    pieces = [written(template, [turn("user", "?"), message])[:-1] for message in messages]
    pieces += [[token] for token in grammar.controls.by_id] + [spelled(template, " ST"), spelled(template, "OP")]
    for count in range(25):
        ids = pieces[count] if count < 2 else [t for piece in rng.choices(pieces[:2] * 5 + pieces, k=4) for t in piece]
        whole, streamed = (ReplyParser(grammar, [], TOOLS, ["STOP"]) for _ in range(2))
        whole.add(ids, final=True)
        deltas = [*(streamed.add([token]) for token in ids), streamed.add([], final=True)]
        assert streamed.reply() == whole.reply()
        for field in ("content", "reasoning_content"):
            assert "".join(delta.get(field, "") for delta in deltas) == whole.reply().message.get(field, "")
