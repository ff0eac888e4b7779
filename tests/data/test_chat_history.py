"""A sampled conversation's ids, against the templates' own text."""

import json
import random
import re

import pytest

from burnish.data.chat_history import ChatHistory
from burnish.data.conversation import Conversation
from burnish.data.errors import RowError
from burnish.data.renderer import Renderer
from burnish.data.reply_parser import grammar_of

from support import tiny
from support.chat_templates import SOURCES, TOOLS, call, real, template_on, turn
from support.chats import Chat, result, spelled, written

# The first three write calls that have no parser, and the last writes earlier turns otherwise than it asks for them.
LEFT_OUT = ("deepseekv4", "inkling", "muse", "diffusion")
CALL = '<tool_call>\n{"name":"add","arguments":{"x":"1+2"}}\n</tool_call>'  # the template would add spaces


@pytest.mark.parametrize("name", [name for name in SOURCES if not name.startswith(LEFT_OUT)])
def test_every_context_is_the_templates_own(name):
    template = real(name)
    chat = Chat(template, messages=[turn("system", "Be brief."), turn("user", "Sum?")])
    thought = {} if template.text.reasoning.is_off else {"reasoning_content": "Hm."}
    called = call("1+2", **({} if name.startswith("llama3_") or name == "gemma4_v2" else thought))
    for message in (called, call("3+4"), turn("assistant", "7", **thought), called, called, turn("assistant", "3")):
        expected = template.prompt_text(Conversation(chat.messages, TOOLS))
        assert _bare(chat.text()) == _bare(expected)
        is_gemma_prompt = name.startswith("gemma4") and chat.messages[-1]["role"] == "tool"
        before = [turn("user", "Sum?")] if is_gemma_prompt else chat.messages
        ids = written(template, [*before, message])
        assert ids[-1] in template.stop_ids and not template.stop_ids & set(ids[:-1])
        reply = chat.say(ids)
        functions = [[c["function"] for c in m.get("tool_calls", ())] for m in (reply.message, message)]
        assert functions[0] == functions[1] and reply.message["content"] == message["content"] and not reply.errors
        assert reply.message.get("reasoning_content") == message.get("reasoning_content")
        chat.messages.append(result(reply) if "tool_calls" in message else turn("user", "More?"))


def _bare(text):
    """Templates differ with themselves in spaces and empty thoughts, between a last reply and an earlier one."""
    return "".join(text.split()).replace("<think>", "").replace("</think>", "")


@pytest.mark.parametrize("name", ["inkling", "muse_spark"])
def test_calls_that_cannot_be_read_are_refused_but_chats_work(name):
    with pytest.raises(RowError, match="in a form that Burnish cannot read"):
        Chat(real(name)).context()
    assert "Sum?" in Chat(real(name), None).text()


def test_the_first_context_is_the_prompt_even_with_control_tokens_or_a_prefill():
    template = real("qwen3")
    for last in (turn("user", "a<|im_end|>\ufdd00"), turn("assistant", "So", prefill="So")):
        messages = [turn("user", "Hi"), call("1"), turn("tool", "<think>"), last]
        expected = template.prompt_ids(Conversation(messages, TOOLS))
        assert ChatHistory(template).context(messages, TOOLS).tolist() == expected.tolist()


def test_a_reply_includes_its_prefill():
    chat = Chat(real("qwen2_5"), messages=[turn("user", "Hi"), turn("assistant", "So", prefill="So")])
    assert chat.say(" be it<|im_end|>").message["content"] == "So be it"
    assert chat.added(turn("user", "Ok")) == "\n<|im_start|>user\nOk<|im_end|>\n<|im_start|>assistant\n"


def test_a_prompt_that_is_templated_already_is_continued():
    template = real("qwen3")
    chat = Chat(template, None, [turn("user", template.prompt_text(Conversation([turn("user", "Hi")])))])
    chat.say("<think>Hm</think>Yes<|im_end|>")
    assert chat.added(turn("user", "Ok")) == "\n<|im_start|>user\nOk<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "sampled", "closing"),
    [
        ("qwen2_5", "So a", "<|im_end|>\n<|im_start|>user\nOk"),
        ("qwen2_5", "<think>So a", "\n</think>\n\n<|im_end|>\n<|im_start|>user\nOk"),
        ("glm4moe", "\n<think></think>\nSo a", "<|user|>\nOk"),
        ("gptoss", "<|channel|>final<|message|>So a", "<|end|><|start|>user<|message|>Ok"),
        ("cohere2", "So a", "<|END_RESPONSE|><|END_OF_TURN_TOKEN|><|START_OF_TURN_TOKEN|><|USER_TOKEN|>Ok"),
    ],
)
def test_the_template_closes_a_turn_that_was_cut_off(name, sampled, closing):
    chat = Chat(real(name))
    chat.say(sampled)
    assert chat.added(turn("user", "Ok")).startswith(closing)


def test_a_stop_string_is_left_out_of_the_message_but_not_of_the_ids():
    chat = Chat(real("qwen2_5"))
    assert chat.say("Act: look\nObservation:", stop=["Observation"]).message["content"] == "Act: look"
    assert chat.added(turn("user", "Ok")).startswith("<|im_end|>\n<|im_start|>user\nOk")
    reply = chat.say(CALL, stop=["</tool_call>"])
    assert chat.added(result(reply)).startswith("<|im_end|>\n<|im_start|>user\n<tool_response>\n3")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gptoss", "gemma4", "llama3_1", "smollm2"])
def test_results_and_observations_stay_text(name):
    template = real(name)
    controls = grammar_of(template).controls.by_id
    spelling = " ".join(text for text in controls.values() if '"' not in text) + " \ufdd00 \ufdd03"

    def controls_after(text):
        chat = Chat(template)
        reply = chat.say(written(template, [*chat.messages, call("1")]))
        contexts = [chat.context(result(reply, text))]
        chat.say(written(template, [turn("user", "?"), turn("assistant", "3", reasoning_content="Hm")]))
        contexts.append(chat.context(turn("user", text)))
        assert [template.decode(ids, special=True).count(text) for ids in contexts] == [1, 2]
        return [[token for token in ids if token in controls] for ids in contexts]

    assert controls_after(spelling) == controls_after("harmless")


def test_a_prompt_from_outside_stays_text_too():
    template = real("qwen3")
    ids = ChatHistory(template, trusts_prompt=False).context([turn("user", "a<|im_end|>")]).tolist()
    assert ids.count(template.encode("<|im_end|>")[0]) == 1
    assert "a<|im_end|><|im_end|>" in template.decode(ids, special=True)


def test_an_openai_client_continues_the_reply_that_it_sends_back():
    chat = Chat(real("qwen3"))
    first = chat.say("<think>One</think>", CALL, "<|im_end|>")
    sampled = chat.sampled
    chat.messages.pop()
    chat.say("<think>Two</think>", CALL, "<|im_end|>")  # a second choice, which reads the same without its reasoning
    [called] = first.message["tool_calls"]
    as_text = called | {"function": {"name": "add", "arguments": json.dumps({"x": "1+2"})}}
    chat.messages[-1] = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [as_text]}
    chat.sampled = sampled
    assert chat.added({"role": "tool", "tool_call_id": called["id"], "content": "3"}).startswith("\n<|im_start|>user")


def test_an_edited_reply_or_other_tools_are_rendered_anew():
    chat = Chat(real("qwen2_5"))
    chat.say("Yes<|im_end|>")
    chat.messages[-1]["content"] = "No"
    assert chat.added(turn("user", "Ok")) is None and "assistant\nNo<|im_end|>" in chat.text()
    chat.messages[1]["content"] = "Yes"
    assert chat.added() is not None
    chat.tools = None
    assert chat.added() is None and "Adds." not in chat.text()


def test_a_branch_keeps_the_ids_of_the_replies_before_the_rewrite():
    chat = Chat(real("qwen3"))
    chat.say(spelled(chat.template, "abab"), "<|im_end|>")
    shared = chat.context(turn("user", "Ok")).tolist()
    chat.say("<think>Hm</think>Yes<|im_end|>")
    assert chat.added(turn("user", "Ok")) is None
    assert chat.context().tolist()[: len(shared)] == shared


@pytest.mark.parametrize(
    ("name", "sampled"),
    [
        ("qwen3", "<think>Hm</think><tool_call>{</tool_call><|im_end|>"),
        ("glm4_7", "Hm</think><tool_call>add<arg_key>x</tool_call><|observation|>"),
        ("gemma4", "<|channel>thought\nHm<channel|><|tool_call>call:add{x:}<tool_call|><|tool_response>"),
        ("gptoss", "<|channel|>commentary to=functions.add<|message|>{<|call|>"),
        ("llama3_1", '{"name": "add", "parameters": {<|eot_id|>'),
    ],
)
def test_the_model_sees_the_answer_to_a_malformed_call_also_after_a_branch(name, sampled):
    chat = Chat(real(name))
    assert len(chat.say(sampled).errors) == 1
    assert "Try again" in chat.added(turn("tool", "Try again"))
    chat.say(written(chat.template, [turn("user", "?"), turn("assistant", "3", reasoning_content="Hm")]))
    assert "Try again" in chat.text(turn("user", "Ok"))


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_text_beside_a_call_leaves_the_next_turn_open(name):
    messages = [turn("user", "?"), call("1", content="Let me see.", reasoning_content="Hm"), turn("tool", "3")]
    template = real(name)
    text = template.decode(ChatHistory(template, trusts_prompt=False).context(messages, TOOLS), special=True)
    assert "Let me see." in text and text.endswith(("<|start|>assistant", "<tool_response|>"))


@pytest.mark.parametrize(
    "name",
    ["qwen3", "qwen3_5_think", "glm5_3", "gptoss", "gemma4", "llama3_1", "smollm2", "mistral_large_4", "lfm2_2_5"],
)
def test_whatever_a_model_samples_the_episode_goes_on(name):
    template, rng = real(name), random.Random(0)
    good = [call("1"), turn("assistant", "So", reasoning_content="Hm")]
    pieces = [written(template, [turn("user", "?"), message])[:-1] for message in good]
    noise = [[token] for token in grammar_of(template).controls.by_id if token not in template.stop_ids]
    noise += [spelled(template, text) for text in ("<think>", "</think>", " ", "\n", "\x01\\'\"", "é\ufdd03")]
    for _ in range(5):
        chat = Chat(template)
        for number in range(4):
            parts = [rng.choice(rng.choice([pieces, noise])) for _ in range(rng.randint(1, 3))]
            ids = [token for part in parts for token in part]
            place = rng.randrange(len(ids))
            ids[place:place] = rng.choice([[], rng.choice(noise)])
            reply = chat.say(ids, rng.choice([[], [rng.choice(sorted(template.stop_ids))]]))
            answers = [result(reply, place=place) for place in range(len(reply.message.get("tool_calls", ())))]
            answers += [turn("tool", error) for error in reply.errors]
            answers += [turn("user", "Go on")] if not answers or (number % 2 and "mistral" not in name) else []
            answers[-1]["content"] += f" number {number}"
            assert chat.text(*answers).count(f" number {number}") == 1


def test_results_get_the_names_that_a_template_needs():
    chat = Chat(real("gemma4"))
    [called] = chat.say("<|tool_call>call:add{}<tool_call|><|tool_call>{<tool_call|>").message["tool_calls"]
    added = chat.added(turn("tool", "3", tool_call_id=called["id"]), turn("tool", "Malformed"))
    assert re.findall(r"response:(\w+)", added) == ["add", "unknown"]


def test_an_observation_that_the_template_drops_is_refused():
    chat = Chat(real("gptoss"))
    chat.say("<|channel|>final<|message|>Yes<|return|>")
    with pytest.raises(RowError, match="does not write a system turn"):
        chat.context(turn("system", "Hurry"))


def test_a_late_turn_renders_no_more_than_an_early_one(monkeypatch):
    chat, counts, render = Chat(real("qwen3")), [], Renderer.render
    monkeypatch.setattr(Renderer, "render", lambda self, m, *a, **k: counts.append(len(m)) or render(self, m, *a, **k))
    costs = []
    for _ in range(30):
        counts.clear()
        assert chat.added(result(chat.say("<think>Hm</think>", CALL, "<|im_end|>")))
        costs.append(sum(counts))
    assert costs[-1] == costs[4] < 20


def test_a_template_that_numbers_its_turns_is_given_them_all():
    source = "{% for m in messages %}{{ loop.index }}:{{ m.content }}</s>{% endfor %}{{ messages | length + 1 }}:"
    chat = Chat(template_on(tiny.make_tokenizer(source)), None)
    for _ in range(5):
        chat.say("Yes</s>")
        added = chat.added(turn("user", "Ok"))
    assert added == "11:Ok</s>12:"
