"""Conversations to token ids, the same way in every method."""

from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from burnish.config.schema import Config
from burnish.config.text import is_unicode, read_text
from burnish.data.groups import Ids
from burnish.data.layouts import Message, RowError
from burnish.errors import InputError, summarize
from burnish.observe.terminal import note

Tools = list[dict[str, Any]] | None

_BUILT_IN = {
    "plain": (
        "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
        "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
    "none": (
        "{% for message in messages %}{{ message.content }}{% if message.role == 'assistant' %}{{ eos_token }}"
        "{% elif message.role == 'system' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
    ),
}


class Template:
    """Sets the chosen template on the tokenizer, so that the trained model is saved with it."""

    def __init__(self, tokenizer: Any, config: Config) -> None:
        self.tokenizer = tokenizer
        self._system, self._kwargs = config.system_prompt, config.template_kwargs
        if config.chat_template != "auto" or not tokenizer.chat_template:
            tokenizer.chat_template = self._choose(config.chat_template)
        if unread := [name for name in self._kwargs if name not in str(tokenizer.chat_template)]:
            note(f"The chat template does not read {', '.join(unread)}, so prompts are rendered without it.")
        self._trial_render()

    def _choose(self, choice: str) -> str:
        if choice == "auto":
            note("The tokenizer has no chat template, so turns are written as 'User: ...' and 'Assistant: ...'.")
            choice = "plain"
        if choice in _BUILT_IN:
            bos = self.tokenizer.bos_token_id
            adds_bos = bos is not None and self.tokenizer("a")["input_ids"][0] == bos
            return ("{{ bos_token }}" if adds_bos else "") + _BUILT_IN[choice]
        if "{{" in choice or "{%" in choice:
            return choice
        if not Path(choice).is_file():
            raise InputError(f"chat_template: '{choice}' is not auto, plain, none, a Jinja template or a file.")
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

    def prompt_ids(self, messages: list[Message], tools: Tools = None) -> Ids:
        return self.encode(self.render(messages, tools, generation_prompt=True))

    def decode(self, ids: Any, *, special: bool = False) -> str:
        ids = np.asarray(ids).tolist()
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)
