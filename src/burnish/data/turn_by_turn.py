"""The plain way to read a chat: each reply is rendered after its own prompt."""

from collections.abc import Iterable

import numpy as np

from burnish.data.chat_text import ChatText
from burnish.data.conversation import Message, Tools
from burnish.data.encoder import Encoder
from burnish.data.groups import Group, Ids, TokenSequence
from burnish.data.tree import shared_length


class TurnByTurn:
    """`stop_ids` are by their text. `trained` are indices of messages."""

    def __init__(self, text: ChatText, encoder: Encoder, stop_ids: dict[str, int]) -> None:
        self.text, self.encoder, self.stop_ids = text, encoder, stop_ids

    def read(self, messages: list[Message], tools: Tools, trained: list[int], max_length: int | None = None) -> Group:
        texts = (self.text.exchange(messages[:index], messages[index], tools) for index in trained)
        exchanges = ((self.encoder.encode(prompt), self._reply_ids(prompt, reply)) for prompt, reply in texts)
        return self.chained(exchanges, [messages[index] for index in trained], tools, max_length)

    def chained(
        self, exchanges: Iterable[tuple[Ids, Ids]], replies: list[Message], tools: Tools, max_length: int | None
    ) -> Group:
        """Each reply's prompt and ids. Where a prompt continues the sequence before it, the two become one."""
        group: Group = []
        for count, (prompt, reply) in enumerate(exchanges, 1):
            is_past_the_end = max_length is not None and len(prompt) >= max_length
            later = [self.alone(message, tools) for message in replies[count:]] if is_past_the_end else []
            sequence = TokenSequence.from_parts(prompt, np.concatenate([reply, *later]))
            if group and shared_length(prompt, group[-1].ids) == len(group[-1].ids):
                earlier = group.pop()
                sequence.trained[: len(earlier.ids)] |= earlier.trained
            group.append(sequence)
            if is_past_the_end:
                break
        return group

    def alone(self, reply: Message, tools: Tools) -> Ids:
        """A reply's ids, at a cost that does not grow with its history."""
        return self._reply_ids(self.text.markers.header, self.text.alone(reply, tools))

    def _reply_ids(self, prompt: str, reply: str) -> Ids:
        ids = self.encoder.encode_after(prompt, reply)
        stop = next((stop for stop in self.stop_ids if reply.endswith(stop)), None)
        if stop is None or ids[-1] == self.stop_ids[stop]:
            return ids
        # Some tokenizers know a control token only after a space, and would spell it out.
        return np.append(self.encoder.encode_after(prompt, reply.removesuffix(stop)), np.int32(self.stop_ids[stop]))
