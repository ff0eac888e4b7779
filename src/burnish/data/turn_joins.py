"""What a template writes between a sampled reply and the next one, and whether it keeps the history before.

The reply's own text is never rendered for this. A stand-in takes its place, so nothing that a model samples can confuse
the template or the search for the reply's end."""

from collections.abc import Hashable
from functools import cached_property, lru_cache
from typing import Any

from burnish.data import probes
from burnish.data.control_tokens import ESCAPE
from burnish.data.conversation import Conversation, Message, Tools
from burnish.data.reply_parser import Reply
from burnish.data.template import Template

_THOUGHT, _END = f"{ESCAPE}2", f"{ESCAPE}3"
_NO_CALL_ID, _NO_NAME = "0" * 9, "unknown"  # of a malformed call

# A history in short: its opening, and the last exchange of each kind. A template that rewrites an exchange rewrites the
# last one of that kind too, so the outline tells as much as the history, at a cost that does not grow.
Outline = dict[Hashable, list[Message]]


class TurnJoins:
    """Takes messages that are escaped."""

    def __init__(self, template: Template) -> None:
        self._text, self._probe = template.text, template.text.renderer.probe
        markers = self._text.markers
        closing = self._probe([probes.USER, probes.CALL], probes.TOOLS).partition(probes.ARGUMENT)[2]
        stop = markers.ending(probes.CALL).stop
        self._call_end = closing.rpartition(stop)[0] if stop in closing else closing.removesuffix(markers.closing)

    def extended(self, outline: Outline, reply: Reply, new: list[Message]) -> Outline:
        exchange = self._exchange(reply, new)
        roles = tuple(dict.fromkeys(message["role"] for message in new))
        kind: Hashable = reply.has_thought, "tool_calls" in exchange[0], roles
        if self._counts_turns:
            kind = len(outline)
        return {key: messages for key, messages in outline.items() if key != kind} | {kind: exchange}

    def after(self, outline: Outline, reply: Reply, is_cut: bool, new: list[Message], tools: Tools) -> str | None:
        """The text from the reply's stop token on, to the end of the next prompt. None if the history is rewritten."""
        history, exchange = [message for part in outline.values() for message in part], self._exchange(reply, new)
        prompt, whole = (self._text.renderer.render(part, tools, ask=True) for part in (history, history + exchange))
        added = whole[len(prompt) :]
        is_kept = whole.startswith(prompt) and _END in added and (_THOUGHT in added or not reply.has_thought)
        if is_kept and not reply.has_thought and "tool_calls" not in exchange[0]:
            # What the template writes before an earlier reply, such as a channel's name, the model must have written.
            is_kept = reply.text.lstrip().startswith(added.partition(_END)[0].strip())
        # A prompt that came as templated text has no turns that a template could write again.
        if not is_kept and not self._text.is_templated(next(iter(outline.values()))):
            return None
        text = whole.rpartition(_END)[2]
        self._text.check_context(exchange[1:], None, text)
        if "tool_calls" in exchange[0]:
            return text.removeprefix(self._call_end) if text.startswith(self._call_end) else None
        if not is_cut:
            return text.removeprefix(self._text.markers.before_stop)
        return added.rpartition(_THOUGHT)[2].replace(_END, "") if reply.ends_in_thought and is_kept else text

    def writable(self, messages: list[Message]) -> list[Message]:
        """A model can write turns that its template cannot. These are the nearest that it can."""
        written, has_called = [], False
        for message in _with_names(messages):
            if message["role"] == "tool" and not has_called and not self._takes_result_without_call:
                message = {"role": "user", "content": message["content"]}
            elif message["role"] != "tool":
                has_called = "tool_calls" in message
                if has_called and message["content"] and not self._takes_text_beside_call:
                    thought = f"{message.get('reasoning_content', '')}\n\n{message['content']}".strip()
                    message = {**message, "content": "", "reasoning_content": thought}
            written.append(message)
        return written

    def _exchange(self, reply: Reply, new: list[Message]) -> list[Message]:
        called = [(call.get("id"), call["function"]["name"]) for call in reply.message.get("tool_calls", ())]
        if not called and new and new[0]["role"] == "tool":  # the answer to a malformed call
            called = [(new[0].get("tool_call_id"), new[0].get("name") or _NO_NAME)]
        stand_in: Message = {"role": "assistant", "content": "" if called else _END}
        if called:
            stand_in["tool_calls"] = [
                {"id": call_id or _NO_CALL_ID, "type": "function", "function": {"name": name, "arguments": {"x": _END}}}
                for call_id, name in called
            ]
        if reply.has_thought:
            stand_in["reasoning_content"] = _THOUGHT
        return self._text.prepared(Conversation(_with_names([stand_in, *new])))

    @cached_property
    def _counts_turns(self) -> bool:
        """Whether the text of an exchange depends on how many came before it."""
        chats = ([probes.USER, *[probes.CALL, probes.TOOL, probes.REPLY, probes.USER] * count] for count in (2, 3))
        shorter, longer = (self._probe(chat, probes.TOOLS, ask=True).rpartition(probes.ARGUMENT)[2] for chat in chats)
        return shorter != longer

    @cached_property
    def _takes_result_without_call(self) -> bool:
        return probes.RESULT in self._probe([probes.USER, probes.REPLY, probes.TOOL], probes.TOOLS, ask=True)

    @cached_property
    def _takes_text_beside_call(self) -> bool:
        """gpt-oss's template refuses it beside reasoning, and Gemma 4's ends the turn with it, after the result."""
        call = self._text.reasoning.placed(probes.CALL | {"content": probes.ANSWER, "reasoning_content": "."})
        text = self._probe([probes.USER, call, probes.TOOL], probes.TOOLS, ask=True)
        return bool(text) and probes.ANSWER not in text.partition(probes.RESULT)[2]


def _with_names(messages: list[Message]) -> list[Message]:
    """Some templates write a result under its tool's name. OpenAI's clients give none, nor does a malformed call."""
    named, unanswered = [], list[dict[str, Any]]()
    for message in messages:
        if message["role"] == "tool":
            fitting = [call for call in unanswered if message.get("tool_call_id") in (None, call.get("id"))]
            if fitting:
                unanswered.remove(fitting[0])
            message = {"name": fitting[0]["function"]["name"] if fitting else _NO_NAME} | message
        else:
            unanswered = list(message.get("tool_calls", ()))
        named.append(message)
    return named


joins_of = lru_cache(8)(TurnJoins)
