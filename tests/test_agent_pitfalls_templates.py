"""Where multi-turn RL goes silently wrong between sampled tokens and a chat template."""

import pytest

from burnish.data.conversation import Conversation

from support.chat_templates import TOOLS, real, turn
from support.chats import Chat, result, spelled

CALL = '<tool_call>\n{"name": "add", "arguments": {"x": "1+2"}}\n</tool_call>'
GLM_CALL = "<tool_call>add<arg_key>x</arg_key><arg_value>1+2</arg_value></tool_call>"
XML_CALL = "<tool_call>\n<function=add>\n<parameter=x>\n1+2\n</parameter>\n</function>\n</tool_call>"
GEMMA_CALL = '<|tool_call>call:add{x:<|"|>1+2<|"|>}<tool_call|>'


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_pitfall_1_sampled_ids_are_never_tokenised_again(name):
    chat = Chat(real(name))
    odd = [*spelled(chat.template, " abab "), chat.template.encode("é")[0]]  # unmerged, and half of a character
    assert chat.template.encode(chat.template.decode(odd)).tolist() != odd
    for _ in range(3):
        earlier = chat.sampled
        reply = chat.say(odd, '<tool_call>{"arguments":{"x":"1+2"},"name":"add"}</tool_call><|im_end|>')
        assert chat.sampled[: len(earlier)] == earlier and chat.added(result(reply))


@pytest.mark.parametrize(
    ("name", "sampled", "join"),
    [
        (
            "qwen2_5",
            f"{CALL}<|im_end|>",
            "\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
        ),
        ("glm4moe", f"{GLM_CALL}<|observation|>", "\n<tool_response>\n3\n</tool_response><|assistant|>"),
        ("gemma4", f"{GEMMA_CALL}<|tool_response>", 'response:add{value:<|"|>3<|"|>}<tool_response|>'),
        (
            "gptoss",
            '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"x":"1+2"}<|call|>',
            '<|start|>functions.add to=assistant<|channel|>commentary<|message|>"3"<|end|><|start|>assistant',
        ),
    ],
)
def test_pitfall_2_a_result_joins_a_call_with_no_token_missing_or_doubled(name, sampled, join):
    chat = Chat(real(name))
    assert chat.added(result(chat.say(sampled))) == join
    assert chat.sampled[-1] in chat.template.stop_ids


@pytest.mark.parametrize(
    ("name", "sampled", "instead"),
    [
        ("glm4moe", f"{GLM_CALL}<|user|>", "<|observation|>\n<tool_response>"),
        ("llama3_1", '<|python_tag|>{"name": "add", "parameters": {"x": "1"}}<|eom_id|>', "<|eot_id|><|start_header"),
    ],
)
def test_pitfall_2_the_templates_stop_token_takes_the_place_of_another(name, sampled, instead):
    chat = Chat(real(name))
    ids, kept = chat.context(result(chat.say(sampled))).tolist(), len(chat.sampled) - 1
    assert chat.sampled[-1] in chat.template.stop_ids and ids[:kept] == chat.sampled[:kept]
    assert chat.template.decode(ids[kept:], special=True).startswith(instead)


def test_pitfall_3_thinking_is_kept_and_stripped_where_the_template_does_so():
    chat = Chat(real("qwen3"))
    assert chat.added(result(chat.say(f"<think>\nFirst\n</think>\n\n{CALL}<|im_end|>")))
    chat.say("It is 3.<|im_end|>")  # with no thought of its own, yet the earlier one goes
    assert chat.added(turn("user", "More?")) is None
    assert chat.text() == chat.template.prompt_text(Conversation(chat.messages, TOOLS)) and "First" not in chat.text()
    assert chat.added(result(chat.say(f"<think>\nSecond\n</think>\n\n{CALL}<|im_end|>")))


@pytest.mark.parametrize(("name", "sampled"), [("qwen3_5_think", f"{XML_CALL}<|im_end|>"), ("glm4_7", GLM_CALL)])
def test_pitfall_4_a_thought_that_the_prompt_opened_stays_out_of_the_content(name, sampled):
    chat = Chat(real(name))
    reply = chat.say("Hidden\n</think>\n\nShown\n\n", sampled)
    assert (reply.message["reasoning_content"], reply.message["content"]) == ("Hidden", "Shown")
    assert chat.added(result(reply)) and chat.text().count("Hidden") == 1
    assert chat.say("Hidden and cut").message == turn("assistant", "", reasoning_content="Hidden and cut")
    history = chat.text(turn("user", "More?"))
    assert "Hidden" not in history and history.count("Shown") == 1 and history.rstrip().endswith("<think>")


@pytest.mark.parametrize(
    ("name", "sampled"),
    [
        ("qwen3", f"<think>Perhaps {CALL}</think>No."),
        ("qwen3", f"<think>Perhaps {CALL}"),
        ("qwen3", f"Perhaps {CALL}</think>No."),
        ("smollm2", f"<think>Perhaps {CALL}</think>No."),
        ("qwen3_5_think", f"Perhaps {XML_CALL}</think>No."),
        ("glm4_7", f"Perhaps {GLM_CALL}"),
        ("gemma4", f"<|channel>thought\nPerhaps {GEMMA_CALL}<channel|>No."),
        ("gptoss", '<|channel|>analysis<|message|><|channel|>commentary to=functions.add<|message|>{"x":"1+2"}<|end|>'),
    ],
)
def test_pitfall_5_a_call_drafted_in_a_thought_is_not_made(name, sampled):
    reply = Chat(real(name)).say(sampled)
    assert "tool_calls" not in reply.message and not reply.errors and "1+2" in str(reply.message)


def test_pitfall_5_a_thought_is_not_closed_by_a_tag_that_it_spells():
    chat = Chat(real("qwen3"))
    assert "tool_calls" not in chat.say("<think>", spelled(chat.template, "</think>"), CALL).message
