"""Conversations to token ids, the same way in every method."""

import hashlib
import json
import re
from contextlib import suppress
from datetime import date
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from burnish.config.schema import Config
from burnish.config.text import is_unicode, read_text
from burnish.data.conversation import Conversation, Message, Tools
from burnish.data.errors import RowError
from burnish.data.groups import Group, Ids, TokenSequence
from burnish.data.tools import with_calls_as_text, with_definitions_as_text
from burnish.data.tree import shared_length
from burnish.errors import InputError, summarize
from burnish.observe.terminal import note

_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_BUILT_IN = {
    "plain": (
        "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
        "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
    "beaver": (
        "BEGINNING OF CONVERSATION: {% for message in messages %}"
        "{% if message.role == 'assistant' %}{{ message.content }}{{ eos_token }}"
        "{% elif message.role == 'system' %}{{ message.content }} "
        "{% else %}USER: {{ message.content }} ASSISTANT:{% endif %}{% endfor %}"
    ),
    "none": (
        "{% for message in messages %}{{ message.content }}{% if message.role == 'assistant' %}{{ eos_token }}"
        "{% elif message.role == 'system' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
    ),
}


class Template:
    """Sets the chosen template on the tokenizer, so that the trained model is saved with it."""

    def __init__(self, tokenizer: Any, config: Config, eos_ids: frozenset[int]) -> None:
        self.tokenizer, self._eos_ids = tokenizer, sorted(eos_ids)
        start = tokenizer("a")["input_ids"][:1]
        self.bos: list[int] = start if start == [tokenizer.bos_token_id] else []  # if the tokenizer adds one
        self.eos: list[int] = self._eos_ids[:1] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.stop_ids = eos_ids | frozenset(self.eos)
        self.notices: set[str] = set()  # about rows; whoever reads the rows shows them
        self.source, self._settings = tokenizer.chat_template, ""
        if config.method == "pretrain":  # text is not rendered, and the model should not gain a template
            return
        self._system = config.system_prompt
        self._kwargs: dict[str, Any] = config.template_kwargs
        if config.chat_template != "auto" or not tokenizer.chat_template:
            tokenizer.chat_template = self._choose(config.chat_template)
        if unread := [name for name in self._kwargs if name not in str(tokenizer.chat_template)]:
            note(f"The chat template does not read {', '.join(unread)}, so prompts are rendered without it.")
        if _TODAY.search(str(tokenizer.chat_template)):  # a run that resumes tomorrow needs today's prompts
            day = config.template_date = config.template_date or date.today()
            pinned = _TODAY.sub(lambda call: json.dumps(day.strftime(call[2])), tokenizer.get_chat_template())
            self._kwargs = {**self._kwargs, "chat_template": pinned}
        elif config.template_date:
            raise InputError("template_date: this chat template writes no date. Remove the key.")
        self.source, self._settings = tokenizer.chat_template, repr((self._system, self._kwargs))
        self._trial_render()

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that changes tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        parts = (self.source, self._settings, vocabulary, self.tokenizer.special_tokens_map, sorted(self.stop_ids))
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _choose(self, choice: str) -> str:
        if choice == "auto":
            note("The tokenizer has no chat template, so turns are written as 'User: ...' and 'Assistant: ...'.")
            choice = "plain"
        if choice in _BUILT_IN:
            return ("{{ bos_token }}" if self.bos else "") + _BUILT_IN[choice]
        if "{{" in choice or "{%" in choice:
            return choice
        if not Path(choice).is_file():
            raise InputError(f"chat_template: '{choice}' is not auto, plain, beaver, none, a Jinja template or a file.")
        return read_text(Path(choice))

    def _trial_render(self) -> None:
        try:
            text = self.render([{"role": "user", "content": "Hello"}], generation_prompt=True)
        except RowError as error:
            raise InputError(f"{error}. Check chat_template, template_kwargs and system_prompt.") from error
        if self._system and self._system.strip() not in text:
            raise InputError("system_prompt: the chat template leaves system messages out. Put it in the prompts.")

    def render(self, messages: list[Message], tools: Tools = None, *, generation_prompt: bool = False) -> str:
        if self._system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        if (tools or any("tool_calls" in m or m["role"] == "tool" for m in messages)) and not self._renders_tools:
            messages = [with_calls_as_text(message) for message in messages]
            messages, tools = with_definitions_as_text(messages, tools) if tools else messages, None
        return self._apply(messages, tools, generation_prompt)

    @cached_property
    def _renders_tools(self) -> bool:
        definition = {"name": "f", "description": "Marker1", "parameters": {"type": "object", "properties": {}}}
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"x": "Marker2"}}}
        messages: list[Message] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "f", "tool_call_id": "a" * 9, "content": "Marker3"},
        ]
        with suppress(RowError):
            text = self._apply(messages, [{"type": "function", "function": definition}], False)
            if all(f"Marker{number}" in text for number in (1, 2, 3)):
                return True
        note("The chat template leaves tools out, so their definitions, calls and results are written as plain text.")
        return False

    def _apply(self, messages: list[Message], tools: Tools, generation_prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=generation_prompt, tokenize=False, **self._kwargs
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RowError(f"the chat template failed with {summarize(error)}") from error

    def encode(self, text: str) -> Ids:
        """The template writes the special tokens, so the tokenizer adds none."""
        if not is_unicode(text):
            raise RowError("the text has half of a surrogate pair, such as \\ud83d. Repair or remove it")
        return np.array(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)

    def prompt_ids(self, prompt: Conversation | list[Message], tools: Tools = None) -> Ids:
        messages, tools = (prompt.messages, prompt.tools) if isinstance(prompt, Conversation) else (prompt, tools)
        if "prefill" in messages[-1]:
            return self.encode(self.render(messages[:-1], tools, generation_prompt=True) + messages[-1]["prefill"])
        return self.encode(self.render(messages, tools, generation_prompt=True))

    def dialogue(self, conversation: Conversation, first: int = 0, max_length: int | None = None) -> Group:
        """Trains the assistant's turns from index `first` on. Sequences come back uncut."""
        group: Group = []
        messages, tools = conversation.messages, conversation.tools
        for index, message in enumerate(messages):
            if index >= max(first, 1) and message["role"] == "assistant" and message.get("weight") != 0:
                sequence = self.reply_sequence(messages[:index], message, tools)
                if message.get("prefill"):
                    sequence.trained[: shared_length(self.prompt_ids(messages[: index + 1], tools), sequence.ids)] = 0
                if group and shared_length(sequence.ids, group[-1].ids) == len(group[-1].ids):
                    earlier = group.pop()
                    sequence.trained[: len(earlier.ids)] |= earlier.trained
                group.append(sequence)
        return group

    def raw_sequence(self, text: str) -> TokenSequence:
        """A text with no template, between one BOS and one EOS, all of it trained."""
        ids = self.encode(text).tolist()
        start, end = ([] if own == wanted else wanted for own, wanted in ((ids[:1], self.bos), (ids[-1:], self.eos)))
        return TokenSequence.from_parts([], [*start, *ids, *end])

    def reply_sequence(self, prompt: list[Message], reply: Message, tools: Tools) -> TokenSequence:
        """The prompt's own ids, then the reply up to its stop token. No generation markers are needed: the reply
        is what rendering it adds to the prompt."""
        before, after = self.render(prompt, tools, generation_prompt=True), self.render([*prompt, reply], tools)
        if not after.startswith(before):  # such as a prompt that opens a reasoning block which replies lack
            ending = reply["content"].rpartition("</think>")[2].strip()
            history = len(commonprefix([after, self.render(prompt, tools)]))
            if (place := after.rfind(ending)) < history:
                raise RowError("the chat template does not write the reply after its prompt. Try chat_template=plain")
            before = commonprefix([before, after[:place]])
        start, whole = self.encode(before), self.encode(after)
        merged = shared_length(start, whole) < len(start)  # a token spans the boundary
        answer = self.encode(after[len(before) :]) if merged else whole[len(start) :]
        stops = np.flatnonzero(np.isin(answer, self._eos_ids))
        quoted = int(np.isin(self.encode(reply["content"]), self._eos_ids).sum()) if len(stops) > 1 else 0
        answer = answer[: stops[min(quoted, len(stops) - 1)] + 1] if len(stops) else np.append(answer, self.eos)
        return TokenSequence.from_parts(start, answer)

    def closed_sequence(
        self, prompt: Conversation | list[Message], replies: list[Message], tools: Tools = None
    ) -> TokenSequence:
        """The ids that `apply_chat_template` gives for the whole conversation, trained after the prompt."""
        if isinstance(prompt, Conversation):
            prompt, tools = prompt.messages, prompt.tools
        whole = self.encode(self.render([*prompt, *replies], tools))
        start = shared_length(self.prompt_ids(prompt, tools), whole)
        return TokenSequence.from_parts(whole[:start], whole[start:])

    def decode(self, ids: Any, *, special: bool = False) -> str:
        ids = np.asarray(ids).tolist()
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
