"""Every chat template that TRL ships. The expected replies are written out for each family of models."""

import itertools
import random
import re
from typing import NamedTuple

import pytest

from burnish.data.conversation import Conversation
from burnish.data.errors import RowError

from support.chat_templates import SOURCES, TOOLS, call, real, replies_of, turn

AS_JSON = '<tool_call>\n{"name": "add", "arguments": {"x": "X"}}\n</tool_call>'
AS_XML = "<tool_call>\n<function=add>\n<parameter=x>\nX\n</parameter>\n</function>\n</tool_call>"
AS_PAIRS = "<tool_call>add<arg_key>x</arg_key><arg_value>X</arg_value></tool_call>"
IN_LINES = "<tool_call>add\n<arg_key>x</arg_key>\n<arg_value>X</arg_value>\n</tool_call>"
AS_PYTHON = "<|tool_call_start|>[add(x='X')]<|tool_call_end|>"
AS_GEMMA = '<|tool_call>call:add{x:<|"|>X<|"|>}<tool_call|>'
AS_DSML = (
    '\n\n<|DSML| calls>\n<|DSML| invoke name="add">\n<|DSML| parameter name="x" string="true">X</|DSML| parameter>\n'
    "</|DSML| invoke>\n</|DSML| calls>"
).replace("|", "\uff5c")
AS_ATEM = (
    ' to=add<|message|><atem:function_calls>\n<atem:invoke name="add">\n<atem:parameter name="x">X</atem:parameter>\n'
    "</atem:invoke>\n</atem:function_calls>"
)
CLOSED, IM_END, DEEPSEEK_END = "\n</think>\n\n", "<|im_end|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"
GEMMA_THOUGHT = "<|channel>thought\nR\n<channel|>"


class Format(NamedTuple):
    stop: str
    plain: str = ""  # what comes before a reply that has no reasoning
    thought: str = "<think>\nR\n</think>\n\n"  # and before one whose reasoning is R
    call: str = ""  # by default, our text form as a plain reply
    call_stop: str = ""
    switch: bool = False  # whether reasoning follows a prompt that is not the default


GLM = Format("<|user|>", "</think>", "R</think>", "</think>" + AS_PAIRS, "<|observation|>")
GEMMA = Format("<turn|>", "", GEMMA_THOUGHT, AS_GEMMA, "<|tool_response>")
OPENED = Format(IM_END, CLOSED, "R" + CLOSED)
NEMOTRON = Format(IM_END, "</think>", "R</think>", f"</think>\n{AS_XML}\n")
SPACED = {"plain": " ", "thought": " <think>\nR\n</think>\n\n"}
FORMATS = {  # the first pattern that a name starts with
    "cohere2": Format("<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    "cohere": Format("<|END_OF_TURN_TOKEN|>"),
    "deepseek(_r1_distill|v3)$": OPENED._replace(stop=DEEPSEEK_END),
    "deepseekv3_v[56]": Format(DEEPSEEK_END, thought="\nR" + CLOSED, switch=True),
    "deepseekv4": Format(DEEPSEEK_END, "</think>", "R</think>", "</think>" + AS_DSML),
    "deepseek": Format(DEEPSEEK_END),
    "gemma4_v2": GEMMA._replace(call_stop=""),
    "gemma4_v6": GEMMA._replace(call_stop="", switch=True),
    "gemma4_v(7|8|9|10)": GEMMA._replace(switch=True),
    "gemma4|diffusion_gemma": GEMMA,
    "gemma": Format("<end_of_turn>"),
    "glm4moe": GLM._replace(
        plain="\n<think></think>\n", thought="\n<think>R</think>\n", call="\n<think></think>\n" + IN_LINES
    ),
    "glm": GLM,
    "gptoss": Format(
        "<|return|>",
        "<|channel|>final<|message|>",
        "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>",
        ' to=functions.add<|channel|>commentary json<|message|>{"x": "X"}',
        "<|call|>",
    ),
    "idefics|smolvlm": Format("<end_of_utterance>", **SPACED),
    "inkling": Format(
        "<|end_message|><|content_model_end_sampling|>",
        "<|content_text|>",
        "<|content_thinking|>R<|end_message|><|message_model|><|content_text|>",
        "<|content_text|><|end_message|><|message_model|>"
        'add<|content_invoke_tool_json|>{"name":"add","args":{"x":"X"}}',
    ),
    "laguna_v4": Format("</assistant>", "</think>", "R</think>", "</think>" + AS_PAIRS),
    "laguna_v3": Format("</assistant>", "", "R</think>", AS_PAIRS, switch=True),
    "laguna": Format("\n</assistant>", "\n", "\nR\n</think>\n", "\n" + IN_LINES, switch=True),
    "lfm2_2_5_v3": Format(IM_END, CLOSED, "R</think>", CLOSED + AS_PYTHON),
    "lfm2_2_5_vl_v2": Format(IM_END, "", "<think>R</think>", AS_PYTHON.replace("'", '"')),
    "lfm2_2_5": Format(IM_END, "", "<think>R</think>", AS_PYTHON),
    "lfm2_v2": Format(IM_END, call=AS_PYTHON),
    "llama3_[12]$": Format("<|eot_id|>", call='{"name": "add", "parameters": {"x": "X"}}'),
    "llama": Format("<|eot_id|>"),
    "mistral_(large|medium)": Format("</s>", "", "[THINK]R[/THINK]", '[TOOL_CALLS]add[ARGS]{"x": "X"}'),
    "mistral_v3": Format("</s>"),
    "mistral|llava": Format("</s>", **SPACED),
    "muse": Format(
        "<|eot|>", " to=user<|message|>", " to=self<|message|>R<|eom|><|start|>assistant to=user<|message|>", AS_ATEM
    ),
    "nemotron_3_(nano|super)": NEMOTRON._replace(thought="R\n</think>\n"),
    "nemotron": NEMOTRON,
    "olmo3_instruct": Format("</s>", call='<function_calls>add(x="X")</function_calls>'),
    "olmo3_think": Format("</s>", CLOSED, "\nR" + CLOSED),
    "phi3|phi4_mini": Format("<|end|>"),
    "qwen3(_v2|_instruct_2507_v2)?$": Format(IM_END, "<think>\n" + CLOSED),
    "qwen3_5_nothink": Format(IM_END, "", "R" + CLOSED, AS_XML, switch=True),
    r"qwen3_\d": OPENED._replace(call=CLOSED + AS_XML),
    "qwen3_thinking": OPENED,
    "qwen3_coder": Format(IM_END, call=AS_XML),
    "lfm2|phi4|qwen|smollm": Format(IM_END),
}


def assert_trains(name, messages, expected, tools=None, **switch):
    """Each reply in the tokenizer's own tokens, after the ids that Transformers makes with the saved template."""
    template = real(name)
    found = replies_of(template.dialogue(Conversation(messages, tools)))
    assert [template.decode(ids, special=True) for _, ids in found] == expected
    places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for (before, ids), place, text in zip(found, places, expected, strict=True):
        prompt = template.tokenizer.apply_chat_template(messages[:place], tools, add_generation_prompt=True, **switch)
        assert before == prompt["input_ids"]
        assert ids == template.tokenizer.encode(text, add_special_tokens=False)
        assert [token in template.stop_ids for token in ids] == [False] * (len(ids) - 1) + [True]
    return template.decode(found[-1][0], special=True)


@pytest.mark.parametrize("name", SOURCES)
def test_two_turns_a_reasoning_reply_and_a_tool_exchange(name):
    form = next(form for pattern, form in FORMATS.items() if re.match(pattern, name))
    first, second = (form.plain + text + form.stop for text in ("A1", "A2"))
    question, answer = turn("user", "Q1"), turn("assistant", "A1")
    chat = [turn("system", "S1"), question, answer, turn("user", "Q2"), turn("assistant", "A2")]
    assert re.findall("[SQA][12]", assert_trains(name, chat, [first, second])) == ["S1", "Q1", "A1", "Q2"]

    switch = {"enable_thinking": True, "thinking": True} if form.switch else {}
    assert_trains(name, [question, answer | {"reasoning_content": "R"}], [form.thought + "A1" + form.stop], **switch)
    inline = turn("assistant", "<think>\nR\n</think>\n\nA1")
    [(_, ids)] = replies_of(real(name).dialogue(Conversation([question, inline])))
    assert "".join(real(name).decode(ids, special=True).split()) == "".join(f"{form.thought}A1{form.stop}".split())

    called = (form.call or form.plain + AS_JSON) + (form.call_stop or form.stop)
    resumed = "<|turn>model\n" + first if name == "diffusion_gemma" else first  # its prompt opens no turn there
    context = assert_trains(
        name, [question, call("X"), turn("tool", "T1", name="add"), answer], [called, resumed], TOOLS
    )
    assert all(text in context for text in ("Adds.", "Q1", "T1"))


def random_chat(rng):
    """Each word is unique, and starts with W if the assistant wrote it."""
    numbers, style = itertools.count(), rng.choice(["none", "none", "field", "inline"])

    def text(letter):
        words = [f"{letter}{next(numbers)}z" for _ in range(rng.randint(1, 2))]
        start, end = rng.choices(["", "", " ", "\n"], k=2)
        return start + rng.choice([" ", "\n\n", ' "é中" ', " <b> ", " \\ "]).join(words) + end

    def thinking(reply):
        if style == "none" or rng.random() < 0.3:
            return reply
        if style == "field":
            return reply | {"reasoning_content": text("W").strip()}
        return reply | {"content": f"<think>{text('W')}</think>{reply['content']}"}

    tools, messages = rng.choice([None, TOOLS]), [turn("system", text("U"))] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 4)):
        messages.append(turn("user", text("U")))
        while tools and rng.random() < 0.4:
            messages += [thinking(call(text("W"))), turn("tool", text("U"))]
        messages.append(thinking(turn("assistant", text("W"), **({"weight": 0} if rng.random() < 0.15 else {}))))
    return Conversation(messages, tools)


def words(text):
    return sorted(re.findall(r"[UW]\d+z", text))


@pytest.mark.parametrize("name", SOURCES)
def test_the_trained_tokens_decode_to_the_replies_and_one_pass_agrees_with_turn_by_turn(name, monkeypatch):
    template, rng = real(name), random.Random(name)
    chats = [random_chat(rng) for _ in range(3)]
    quick = [replies_of(template.dialogue(chat)) for chat in chats]
    for chat, found in zip(chats, quick, strict=True):
        replies = [m for m in chat.messages if m["role"] == "assistant" and "weight" not in m]
        assert [words(template.decode(ids, special=True)) for _, ids in found] == [words(str(m)) for m in replies]
        assert all(ids[-1] in template.stop_ids for _, ids in found)
    monkeypatch.setattr(template._one_pass, "read", lambda *_: [])
    assert [replies_of(template.dialogue(chat)) for chat in chats] == quick


@pytest.mark.parametrize(
    ("name", "reply", "reason"),
    [
        ("gptoss", call("first", "second"), "the chat template of tiny does not write every tool call"),
        ("llama3_1", call("X", content="Let me see."), "does not write the reply's text beside its tool call"),
        ("llama3_1", call("first", "second"), "only supports single tool-calls"),
    ],
)
def test_a_row_that_a_template_cannot_write_whole_is_refused(name, reply, reason):
    with pytest.raises(RowError, match=reason):
        real(name).dialogue(Conversation([turn("user", "Q1"), reply], TOOLS))


@pytest.mark.parametrize(("name", "share"), [("smollm2", 1.1), ("llama3_1", 1.1), ("qwen3", 2), ("qwen3_5_think", 2)])
def test_a_long_chat_is_rendered_and_tokenised_about_once(name, share, monkeypatch):
    template, rendered, encoded = real(name), [], []
    chat = Conversation([turn(role, f"Text {n}. " * 20) for n in range(60) for role in ("user", "assistant")])
    last = template.dialogue(chat)[-1]
    render, backend = template.tokenizer.apply_chat_template, template.encoder._backend

    class Counted:
        def encode_batch_fast(self, texts, **keys):
            encoded.extend(texts)
            return backend.encode_batch_fast(texts, **keys)

    def counted(messages, **keys):
        rendered.extend(messages)
        return render(messages, **keys)

    monkeypatch.setattr(template.tokenizer, "apply_chat_template", counted)
    monkeypatch.setattr(template.encoder, "_backend", Counted())
    template.dialogue(chat)
    assert 0.9 < len(rendered) / len(chat.messages) <= share
    assert 0.9 < len("".join(encoded)) / len(template.decode(last.ids, special=True)) <= share
