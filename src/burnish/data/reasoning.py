"""Where a chat template wants an assistant's reasoning, and whether its prompts leave room for it."""

import re
from typing import Any

from burnish.data import probes
from burnish.data.conversation import Message
from burnish.data.errors import RowError
from burnish.data.renderer import Renderer

_THINK = ("<think>\n", "\n</think>\n\n")
_GEMMA = ("<|channel>thought\n", "\n<channel|>")
_SWITCHES = ("enable_thinking", "thinking")
_INLINE = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


class Reasoning:
    def __init__(self, renderer: Renderer, arguments: dict[str, Any]) -> None:
        self.opening, self.closing = _GEMMA if "<channel|>" in renderer.dated["default"] else _THINK
        self.open_tag, self.close_tag = self.opening.strip(), self.closing.strip()
        switch = dict.fromkeys(_SWITCHES, True)
        usual, thinking = (
            renderer.probe([probes.USER], None, ask=True, **kwargs).partition(probes.QUESTION)[2]
            for kwargs in ({}, switch)
        )
        self._starts_open = self.is_open(usual)
        can_switch = bool(thinking) and not thinking.startswith(usual)
        self.is_off = can_switch or usual.rstrip().endswith(self.close_tag)
        self._switch = switch if can_switch and not arguments.keys() & switch else {}
        self.switch_name = _SWITCHES[_SWITCHES[0] not in renderer.dated["default"]]

        def written(reply: Message) -> str:
            tools = probes.TOOLS if "tool_calls" in reply else None
            return renderer.probe([probes.USER, reply], tools, **(switch if can_switch else {}))

        apart, beside_call = (written(_with_field(reply, probes.REASONING)) for reply in (probes.REPLY, probes.CALL))
        self._reply_has_field, self._call_has_field = probes.REASONING in apart, probes.REASONING in beside_call
        inline = written({**probes.REPLY, "content": f"<think>{probes.REASONING}</think>{probes.ANSWER}"})
        is_the_same = "".join(inline.split()) == "".join(apart.split())
        self._takes_inline = self.opening == _THINK[0] and (is_the_same or not self._reply_has_field)

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.open_tag)

    def placed(self, message: Message) -> Message:
        """The message with its reasoning in the field or the tags that the template reads."""
        reasoning, content = message.get("reasoning_content"), message["content"]
        if message["role"] != "assistant" or not (reasoning or "</think>" in content):
            return message
        if not reasoning:
            if self._starts_open and "<think>" not in content:  # as it is sampled after such a prompt
                content = _THINK[0] + content
            if not (inline := _INLINE.match(content)):
                return message
            if not inline[1].strip() and (self.is_off or not self._takes_inline):
                return {**message, "content": inline[2].lstrip("\n")}  # the template writes its own empty block
            if self._takes_inline:
                return {**message, "content": content}
            reasoning, content = inline[1].strip("\n"), inline[2].lstrip("\n")
        rest = {key: value for key, value in message.items() if key != "reasoning_content"}
        if self._call_has_field if "tool_calls" in message else self._reply_has_field:
            return _with_field({**rest, "content": content}, reasoning)
        return {**rest, "content": f"{self.opening}{reasoning}{self.closing}{content}"}

    def is_in(self, message: Message) -> bool:
        return bool(message.get("reasoning_content")) or message["content"].lstrip().startswith(self.open_tag)

    def switch_for(self, reply: Message) -> dict[str, bool]:
        """The arguments without which no prompt would ask for this reply's reasoning."""
        if not (self.is_off and (self.is_in(reply) or "thinks" in reply)):
            return {}
        if not self._switch:
            raise RowError(
                "the reply has reasoning, but the chat template's prompt turns thinking off. "
                f"Set template_kwargs.{self.switch_name}=true, or remove the reasoning"
            )
        return self._switch

    def without_empty_block(self, reply: str) -> str:
        """Some templates write one before the reply's own block, when they are kept from seeing that."""
        empty, _, rest = reply.partition(self.close_tag)
        is_doubled = empty.strip() in ("", self.open_tag) and rest.lstrip().startswith(self.open_tag)
        return rest.lstrip() if is_doubled else reply

    def continuing(self, prompt: str, reply: str, message: Message) -> str:
        """A reply that was rendered for another prompt, made to follow one that has opened a reasoning block."""
        if not self.is_open(prompt):
            return reply
        if reply.lstrip().startswith(self.open_tag):
            return reply.lstrip().removeprefix(self.open_tag).removeprefix("\n" if prompt.endswith("\n") else "")
        if self.close_tag in reply or self.is_in(message):
            return reply
        return self.closing + reply.lstrip("\n")


def _with_field(message: Message, reasoning: str) -> Message:
    return {**message, "reasoning_content": reasoning, "thinking": reasoning}  # gpt-oss reads the second
