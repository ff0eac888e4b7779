"""The token ids of a conversation that is being sampled. Replies stay as they were sampled, since their text may
encode to other ids."""

import hashlib
import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from burnish.data.call_arguments import checked_arguments
from burnish.data.conversation import Conversation, Message, Tools
from burnish.data.errors import RowError
from burnish.data.groups import Ids
from burnish.data.reply_parser import Reply, ReplyParser, grammar_of
from burnish.data.template import Template
from burnish.data.tree import shared_length
from burnish.data.turn_joins import Outline, joins_of

__all__ = ["ChatHistory", "Reply"]


@dataclass(eq=False)
class _Turn:
    template: Template
    context: Ids
    body: Ids  # what was sampled, but for its stop token
    stop: list[int]  # empty if it was cut off
    reply: Reply  # escaped
    outline: Outline  # of the messages before it

    @cached_property
    def retokenised(self) -> Ids:
        before, text = (self.template.decode(ids, special=True) for ids in (self.context[-4:], self.body))
        return self.template.encoder.encode_after(before, text)


@dataclass(eq=False)
class _Node:
    """A place in the tree of all the conversations so far."""

    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    turns: list[_Turn] = field(default_factory=list)  # the sampled replies that read as the message that leads here


@dataclass
class _Path:
    """One conversation in that tree."""

    tools: str
    node: _Node
    given: list[Message] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # escaped, and with the reasoning that was sampled
    turns: list[_Turn] = field(default_factory=list)
    answered: int = 0  # the number of messages up to the last of `turns`


class ChatHistory:
    """One episode's conversations. Text that spells a control token stays text, except, with `trusts_prompt`, in the
    messages of the first call, which are read like a dataset's."""

    def __init__(self, template: Template, *, trusts_prompt: bool = True) -> None:
        self._template, self._grammar, self._joins = template, grammar_of(template), joins_of(template)
        self._controls, self._trusts_prompt = self._grammar.controls, trusts_prompt
        self._trusted: set[_Node] = set()
        self._root = _Node()
        self._path: _Path | None = None  # the latest, which the next call most likely continues

    def context(self, messages: list[Message], tools: Tools = None) -> Ids:
        """What the next reply is sampled from. Raises RowError for what the template cannot write."""
        if tools and not self._grammar.calls:
            raise RowError(
                "the chat template writes tool calls in a form that Burnish cannot read. "
                "Set chat_template to plain or to a file"
            )
        path = self._follow(messages, tools)
        tools = self._controls.escaped(tools, as_text=not self._trusts_prompt)
        ids = self._continued(path, tools) if path.turns and "prefill" not in messages[-1] else None
        return self._rendered(path, tools) if ids is None else ids

    def record(
        self, messages: list[Message], tools: Tools, context: Ids, sampled_ids: Sequence[int], stop: Sequence[str] = ()
    ) -> Reply:
        """The reply's message ends before the first of the `stop` strings, as in OpenAI's API."""
        sampled = np.array(sampled_ids, np.int32)
        parser = ReplyParser(self._grammar, context, tools, stop, messages[-1].get("prefill", ""))
        parser.add(sampled.tolist(), final=True)
        reply = parser.reply(hashlib.sha256(context[-4096:].tobytes() + sampled.tobytes()).hexdigest())

        path = self._follow(messages[:-1] if "prefill" in messages[-1] else messages, tools)
        if path.turns:
            outline = self._joins.extended(path.turns[-1].outline, path.turns[-1].reply, path.messages[path.answered :])
        else:
            outline = {"opening": self._template.text.prepared(Conversation(self._joins.writable(path.messages)))}
        end = len(sampled) - int(len(sampled) > 0 and int(sampled[-1]) in self._template.stop_ids)
        escaped = replace(reply, message=self._controls.escaped(reply.message, as_text=True))
        turn = _Turn(self._template, context, sampled[:end], sampled[end:].tolist(), escaped, outline)
        path.node.children.setdefault(_key(reply.message), _Node()).turns.append(turn)
        return reply

    def _follow(self, messages: list[Message], tools: Tools) -> _Path:
        is_first, definitions = self._path is None, json.dumps(tools or None, sort_keys=True)
        messages = [m for m in messages[:-1] if "prefill" not in m] + messages[-1:]  # a reply includes its prefill
        path = self._path
        if path is None or path.tools != definitions or messages[: len(path.given)] != path.given:
            path = self._path = _Path(definitions, self._root.children.setdefault(definitions, _Node()))
        for given in messages[len(path.given) :]:
            message = _usual(given)
            path.node = path.node.children.setdefault(_key(message), _Node())
            if is_first and self._trusts_prompt:
                self._trusted.add(path.node)
            message = self._controls.escaped(message, as_text=path.node not in self._trusted)
            if turn := _sampled_as(message, path.node.turns):
                message = turn.reply.message | message
                path.turns.append(turn)
                path.answered = len(path.messages) + 1
            path.given.append(dict(given))
            path.messages.append(message)
        return path

    def _continued(self, path: _Path, tools: Tools) -> Ids | None:
        turn = path.turns[-1]
        reply = replace(turn.reply, message=path.messages[path.answered - 1])  # a client may have renamed the calls
        text = self._joins.after(turn.outline, reply, not turn.stop, path.messages[path.answered :], tools)
        if text is None:
            return None
        stop = self._template.decode(turn.stop, special=True)
        if stop and text.startswith(stop):
            return np.concatenate(
                [turn.context, turn.body, turn.stop, self._controls.encode(text.removeprefix(stop), stop)],
                dtype=np.int32,
            )
        # The turn was cut off, or the template closes it with another token than the model did.
        return np.concatenate([turn.context, turn.body, self._controls.encode(text, "\n")])

    def _rendered(self, path: _Path, tools: Tools) -> Ids:
        """The template's own text. A reply that stands in it as it was sampled keeps its ids."""
        is_prompt = path.node in self._trusted
        messages = path.messages if is_prompt else self._joins.writable(path.messages)
        ids = self._controls.encode(self._template.prompt_text(Conversation(messages, tools)))
        for turn in path.turns:
            if not np.array_equal(turn.retokenised, turn.body):
                start = np.concatenate([turn.context, turn.retokenised])
                if shared_length(ids, start) == len(start):
                    ids = np.concatenate([turn.context, turn.body, ids[len(start) :]])
        return ids


def _usual(message: Message) -> Message:
    """OpenAI's clients send null for what is missing, and a call's arguments as JSON text."""
    usual = {key: value for key, value in message.items() if value or key == "prefill"}
    if "tool_calls" in usual:
        usual["tool_calls"] = [{**call, "function": _with_arguments(call["function"])} for call in usual["tool_calls"]]
    return {"content": ""} | usual


def _with_arguments(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str):
        return {**function, "arguments": arguments}
    try:
        return {**function, "arguments": checked_arguments(json.loads(arguments))}
    except (ValueError, RecursionError) as error:
        raise RowError(f"the arguments of a call to {function['name']} cannot be read: {error}") from error


def _key(message: Message) -> Hashable:
    """What makes two messages the same. Of a reply, that is only what every client sends back."""
    if message["role"] != "assistant":
        return json.dumps(message, sort_keys=True, default=str)
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message["content"].strip(), json.dumps(calls, sort_keys=True, default=str), "prefill" in message


def _sampled_as(message: Message, turns: list[_Turn]) -> _Turn | None:
    """Among replies that read the same, the calls' ids and the reasoning tell which is meant. Else it is the latest."""

    def ids_of(reply: Message) -> list[str]:
        return [call.get("id") for call in reply.get("tool_calls", ())]

    thought = message.get("reasoning_content", "").strip()
    fitting = [turn for turn in reversed(turns) if thought in ("", turn.reply.message.get("reasoning_content"))]
    return max(fitting, key=lambda turn: ids_of(turn.reply.message) == ids_of(message), default=None)
