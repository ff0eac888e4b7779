"""Conversations to token ids, the same way in every method."""

import hashlib
from collections.abc import Collection
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from burnish.config.parts import Prompting
from burnish.config.text import read_text
from burnish.data import probes
from burnish.data.chat_text import ChatText
from burnish.data.conversation import Conversation, Message
from burnish.data.encoder import Encoder
from burnish.data.errors import RowError
from burnish.data.groups import Group, Ids, TokenSequence
from burnish.data.one_pass import OnePass
from burnish.data.reasoning import Reasoning
from burnish.data.renderer import NOTICES, TODAY, Renderer
from burnish.data.saved_template import Preamble, reads, unwrap
from burnish.data.tree import shared_length
from burnish.data.turn_by_turn import TurnByTurn
from burnish.data.turn_markers import TurnMarkers
from burnish.errors import InputError
from burnish.observe.terminal import logger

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

    def __init__(self, tokenizer: Any, prompting: Prompting | None, eos_ids: frozenset[int]) -> None:
        self.tokenizer, self.encoder = tokenizer, Encoder(tokenizer)
        start = tokenizer("a")["input_ids"][:1]
        self.bos: list[int] = start if start == [tokenizer.bos_token_id] else []  # if the tokenizer adds one
        self.eos: list[int] = sorted(eos_ids)[:1] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.stop_ids = eos_ids | frozenset(self.eos)  # also those that the template ends replies with
        self.source = tokenizer.chat_template  # without what a run adds to it
        self.system_prompt: str | None = None  # the config's, or else the one that the model was saved with
        self.notices: set[str] = set()  # about rows; whoever reads the rows shows them
        self.date: date | None = None  # for a template that writes it
        self._renderer: Renderer | None = None
        self._settings: object = None
        self._data_notices: set[str] = set()
        if prompting is None:  # plain text is not rendered, and the model should not gain a template
            return

        sources, preamble = self._choose(prompting)
        self.date = _date(prompting, sources)
        renderer = self._renderer = Renderer(tokenizer, sources, preamble, self.date)
        try:
            renderer.render([probes.USER], ask=True)
        except RowError as error:
            raise InputError(f"{error}. Check chat_template, template_kwargs and system_prompt.") from error
        self.source, tokenizer.chat_template = _as_stored(sources), _as_stored(renderer.saved(NOTICES))
        self.system_prompt = preamble.system_prompt
        self._settings = renderer.dated, preamble.system_prompt, preamble.template_kwargs

        controls = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        known = {token for token, index in controls.items() if index in self.stop_ids}
        bos, eos = tokenizer.bos_token or "", self.decode(self.eos, special=True)
        markers = TurnMarkers(renderer, set(controls), known, eos, bos)
        stops = {stop: controls[stop] if stop in controls else self.eos[0] for stop in markers.stops}
        self.stop_ids |= set(stops.values())
        self.text = ChatText(renderer, markers, Reasoning(renderer, preamble.template_kwargs), _name(prompting), bos)
        self.notices = self.text.notices
        self._turn_by_turn = TurnByTurn(self.text, self.encoder, stops)
        self._one_pass = OnePass(self._turn_by_turn)

    def fit_to_data(self, notices: Collection[str]) -> None:
        """Leaves out of the saved template what no source needs. `notices` are those of one source."""
        self._data_notices.update(notices)
        if self._renderer:
            used = [name for name, notice in NOTICES.items() if notice in self._data_notices]
            self.tokenizer.chat_template = _as_stored(self._renderer.saved(used))

    def _choose(self, prompting: Prompting) -> tuple[dict[str, str], Preamble]:
        """The templates by name. Defaults that a model was saved with hold until they are set again."""
        templates = self.source if isinstance(self.source, dict) else {"default": self.source or ""}
        sources, saved = {}, Preamble()
        for name, template in templates.items():
            sources[name], preamble = unwrap(template)
            saved = saved.under(preamble)
        if prompting.chat_template != "auto" or not self.source:
            source, preamble = unwrap(self._named(prompting.chat_template))
            sources, saved = {"default": source}, saved.under(preamble)
        if "default" not in sources:
            raise InputError(f"None of the chat templates {', '.join(sources)} is the default. Set chat_template.")
        for key in prompting.template_kwargs.keys() & {"messages", "add_generation_prompt"}:
            raise InputError(f"template_kwargs.{key}: each row sets this. Remove the key.")
        if unread := [key for key in prompting.template_kwargs if not any(reads(s, key) for s in sources.values())]:
            logger.info(f"The chat template does not read {', '.join(unread)}, so prompts are rendered without it.")
        return sources, saved.under(Preamble(prompting.system_prompt, prompting.template_kwargs))

    def _named(self, choice: str) -> str:
        if choice == "auto":
            logger.info("The tokenizer has no chat template, so turns are written as 'User: ...' and 'Assistant: ...'.")
            choice = "plain"
        if choice in _BUILT_IN:
            return ("{{ bos_token }}" if self.bos else "") + _BUILT_IN[choice]
        if _is_jinja(choice):
            return choice
        if not Path(choice).is_file():
            raise InputError(f"chat_template: '{choice}' is not auto, plain, beaver, none, a Jinja template or a file.")
        return read_text(Path(choice))

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that changes tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        special = self.tokenizer.special_tokens_map, self.tokenizer.split_special_tokens
        parts = (self._settings, vocabulary, special, self.bos, self.eos, sorted(self.stop_ids))
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def encode(self, text: str) -> Ids:
        return self.encoder.encode(text)

    def decode(self, ids: Any, *, special: bool = False) -> str:
        ids = np.asarray(ids).tolist()
        return self.tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def raw_sequence(self, text: str) -> TokenSequence:
        """A text with no template, between one BOS and one EOS, all of it trained."""
        if self._renderer and self.text.markers.is_templated(text):  # it has its own ends
            body, stop = self.text.markers.split_stop(text)
            if stop:
                ids = self.encode(text[: text.index(stop, len(body))] + stop).tolist()
                lacks_bos = self.text.markers.writes_bos and ids[:1] != self.bos
                return TokenSequence.from_parts([], [*self.bos * lacks_bos, *ids])
        ids = self.encode(text).tolist()
        start = [] if ids[:1] == self.bos else self.bos
        end = [] if ids[-1:] == self.eos else self.eos
        return TokenSequence.from_parts([], [*start, *ids, *end])

    def prompt_text(self, conversation: Conversation) -> str:
        """What sampling starts from. A last assistant's message with a prefill is continued."""
        return self.text.prompt(self.text.prepared(conversation), conversation.tools)

    def prompt_ids(self, conversation: Conversation) -> Ids:
        return self.encode(self.prompt_text(conversation))

    def after_one_prompt(self, completions: list[list[Message]]) -> list[list[Message]]:
        """Completions that are compared: if one needs the template's thinking prompt, all follow it."""
        reasoning = self.text.reasoning
        if reasoning.is_off and any(reasoning.is_in(reasoning.placed(turn)) for turns in completions for turn in turns):
            return [[{**turn, "thinks": True} for turn in turns] for turns in completions]
        return completions

    def closed_sequence(self, prompt: Conversation, replies: list[Message]) -> TokenSequence:
        """The whole conversation as the template closes it, trained after the prompt."""
        whole = self.encode(self.text.closed(self.text.prepared(prompt.followed_by(replies)), prompt.tools))
        start = shared_length(self.prompt_ids(prompt), whole)
        return TokenSequence.from_parts(whole[:start], whole[start:])

    def dialogue(self, conversation: Conversation, first: int = 0, max_length: int | None = None) -> Group:
        """Trains the assistant's turns from index `first` on, each after exactly the prompt that would ask for it.
        That is one sequence, unless the template rewrites earlier turns, as those that drop old reasoning do.

        Sequences are not cut, and hold each trained token once. Those past `max_length` are only good for counting."""
        turns = enumerate(conversation.messages)
        trained = [i for i, m in turns if i >= max(first, 1) and m["role"] == "assistant" and m.get("weight") != 0]
        if not trained:
            return []
        messages, tools = self.text.prepared(conversation)[: trained[-1] + 1], conversation.tools
        quick = self._one_pass.read(messages, tools, trained, max_length)
        return quick or self._turn_by_turn.read(messages, tools, trained, max_length)


def _as_stored(templates: dict[str, str]) -> str | dict[str, str]:
    return templates if len(templates) > 1 else templates["default"]


def _is_jinja(choice: str) -> bool:
    return "{{" in choice or "{%" in choice


def _name(prompting: Prompting) -> str:
    if prompting.chat_template == "auto":
        return f"the chat template of {prompting.tokenizer_name}"
    if _is_jinja(prompting.chat_template):
        return "the given chat template"
    return f"the chat template {prompting.chat_template}"


def _date(prompting: Prompting, sources: dict[str, str]) -> date | None:
    if any(TODAY.search(source) for source in sources.values()):
        return prompting.template_date or date.today()
    if prompting.template_date:
        raise InputError("template_date: this chat template writes no date. Remove the key.")
    return None
