"""Messages to text, by a chat template that is fitted to keep all of them."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from datetime import date
from functools import cache
from typing import Any

from jinja2 import TemplateError

from burnish.data import probes
from burnish.data.conversation import Message, Tools
from burnish.data.errors import RowError
from burnish.data.saved_template import Preamble, wrap
from burnish.errors import summarize

TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
NOTICES = {
    "developer": "The chat template has no developer role, so those turns are written as the system's.",
    "tools": "The chat template leaves tools out, so their definitions, calls and results are written as plain text.",
    "system": "The chat template has no system turn, so the system text opens the user's turn.",
}

# For each rewrite, a conversation and the texts that a template must keep of it to do without.
_TESTS: dict[str, tuple[list[Message], Tools, list[str]]] = {
    "parts": ([probes.USER], None, [probes.QUESTION]),
    "system": ([probes.SYSTEM, probes.USER, probes.REPLY], None, [probes.RULE, probes.QUESTION]),
    "developer": ([probes.DEVELOPER, probes.USER], None, [probes.RULE, probes.QUESTION]),
    "tools": (
        [probes.USER, probes.CALL, probes.TOOL],
        probes.TOOLS,
        [probes.DESCRIPTION, probes.ARGUMENT, probes.RESULT],
    ),
}


class Renderer:
    """`sources` are by name, as in Transformers: `tool_use` is for conversations with tools, else `default`."""

    def __init__(self, tokenizer: Any, sources: dict[str, str], preamble: Preamble, day: date | None) -> None:
        self._tokenizer, self._sources, self._preamble = tokenizer, sources, preamble
        self.dated = sources
        if day:  # a run that resumes tomorrow needs today's prompts
            self.dated = {n: TODAY.sub(lambda call: json.dumps(day.strftime(call[2])), s) for n, s in sources.items()}
        self._needed = {name: self._needed_rewrites(name) for name in sources}
        self._wrapped = cache(lambda name, rewrites: wrap(self.dated[name], replace(preamble, rewrites=rewrites)))

    def render(self, messages: list[Message], tools: Tools = None, *, ask: bool = False, **kwargs: Any) -> str:
        """With `ask`, the text ends in the generation prompt."""
        template = self._wrapped(self._name(tools), self.rewrites_of(messages, tools))
        return self._apply(template, messages, tools or None, ask, **kwargs)

    def probe(self, messages: list[Message], tools: Tools = None, *, ask: bool = False, **kwargs: Any) -> str:
        """Empty where the template refuses."""
        try:
            return self.render(messages, tools, ask=ask, **kwargs)
        except RowError:
            return ""

    def rewrites_of(self, messages: list[Message], tools: Tools) -> frozenset[str]:
        """Those that change this conversation. The others would only cost time."""
        roles = {"tool" if "tool_calls" in message else message["role"] for message in messages}
        needed, used = self._needed[self._name(tools)], {"parts"} | (roles & {"system", "developer"})
        has_definitions = tools or "tools" in self._preamble.template_kwargs
        if has_definitions or "tool" in roles:
            used.add("tools")
        if self._preamble.system_prompt is not None or "developer" in roles or (has_definitions and "tools" in needed):
            used.add("system")
        return needed & used

    def saved(self, used: Collection[str]) -> dict[str, str]:
        """With the rewrites that a run used, and those that its model came with."""
        kept = {"parts", *used, *self._preamble.rewrites}
        return {
            name: wrap(source, replace(self._preamble, rewrites=self._needed[name] & kept))
            for name, source in self._sources.items()
        }

    def _name(self, tools: Tools) -> str:
        return "tool_use" if tools and "tool_use" in self._sources else "default"

    def _needed_rewrites(self, name: str) -> frozenset[str]:
        rewrites: frozenset[str] = frozenset()
        for rewrite, (messages, tools, kept) in _TESTS.items():
            template = wrap(self.dated[name], Preamble(None, self._preamble.template_kwargs, rewrites & {"parts"}))
            if not self._keeps(template, messages, probes.TOOLS if name == "tool_use" else tools, kept):
                rewrites |= {rewrite}
        return rewrites

    def _keeps(self, template: str, messages: list[Message], tools: Tools, kept: list[str]) -> bool:
        try:
            text = self._apply(template, messages, tools, messages[-1]["role"] != "assistant")
        except RowError:
            return False
        return all(part in text for part in kept)

    def _apply(self, template: str, messages: list[Message], tools: Tools, ask: bool, **kwargs: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, add_generation_prompt=ask, tokenize=False, **kwargs
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError, LookupError) as error:
            raise RowError(f"the chat template failed with {summarize(error)}") from error
