"""A live chat. Replies stay as they were sampled, since their text may encode to other ids."""

from collections.abc import Sequence

import numpy as np

from burnish.data.conversation import Conversation, Message
from burnish.data.errors import RowError
from burnish.data.groups import Ids
from burnish.data.template import Template
from burnish.observe.terminal import logger


class LiveChat:
    """`ask` and `answer` alternate. Old turns are forgotten to keep a prompt within `room`."""

    def __init__(self, template: Template, room: int, max_length: int) -> None:
        self._template, self._room, self._max_length = template, room, max_length
        self._messages: list[Message] = []
        self._prompt = ""  # the latest, as rendered
        self._ids: Ids = np.zeros(0, np.int32)  # of that prompt and its reply

    def ask(self, line: str) -> Ids:
        """The ids to sample from. After a `RowError`, the conversation is as it was."""
        messages = [*self._messages, {"role": "user", "content": line}]
        prompt = self._template.prompt_text(Conversation(messages))
        ids = self._extended(prompt)
        while len(ids) > self._room and len(messages) > 1:
            logger.info("The conversation outgrew max_length, so its oldest turn is forgotten.")
            messages = messages[2:]
            prompt = self._template.prompt_text(Conversation(messages))
            ids = self._template.encode(prompt)
        if len(ids) >= self._max_length:
            raise RowError(f"it is longer than the {self._max_length} tokens that the model takes")
        self._messages, self._prompt, self._ids = messages, prompt, ids
        return ids

    def answer(self, reply: str, sampled: Sequence[int]) -> None:
        self._messages.append({"role": "assistant", "content": reply})
        # The template closes the turn its own way.
        kept = sampled[:-1] if sampled[-1] in self._template.stop_ids else sampled
        self._ids = np.concatenate([self._ids, np.array(kept, np.int32)])

    def _extended(self, prompt: str) -> Ids:
        """The ids so far and what the template adds, unless it rewrote the history."""
        whole = self._template.encode(prompt)
        if not self._messages or not prompt.startswith(self._prompt):
            return whole
        gap, reply = prompt[len(self._prompt) :], self._messages[-1]["content"]
        if (place := gap.find(reply)) < 0 or gap[:place].strip():
            return whole
        end = len(self._prompt) + place + len(reply)
        return np.concatenate([self._ids, self._template.encoder.encode_after(prompt[:end], prompt[end:])])
