"""A whole chat from one rendering and one call of the tokenizer, for templates that only append turn after turn."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from burnish.data import probes
from burnish.data.chat_text import ChatText
from burnish.data.conversation import Message, Tools
from burnish.data.errors import RowError
from burnish.data.groups import Group, Ids, TokenSequence
from burnish.data.tree import shared_length

_BY_ROLE = {message["role"]: message for message in (probes.SYSTEM, probes.DEVELOPER, probes.USER, probes.TOOL)}


class _Reply(NamedTuple):
    """What a template may treat differently in an assistant's turn."""

    has_text: bool
    has_calls: bool
    has_field: bool
    has_tags: bool


_Kind = _Reply | str  # of a turn: any other is known by its role


class OnePass:
    """Replies are found between the template's header and its stop tokens. That is trusted only for chats of a shape
    on which it gives what `turn_by_turn` gives, which is tried once for each shape on a made-up chat."""

    def __init__(
        self,
        text: ChatText,
        stop_ids: dict[str, int],
        encode: Callable[[str], Ids],
        turn_by_turn: Callable[[list[Message], Tools, list[int]], Group],
    ) -> None:
        self._text, self._stop_ids, self._encode, self._turn_by_turn = text, stop_ids, encode, turn_by_turn
        self._header, prompt = text.markers.header, text.markers.prompt
        ids = encode(prompt)
        self._header_ids = ids[shared_length(encode(prompt.removesuffix(self._header)), ids) :].tobytes()
        self._way_for = lru_cache(4096)(self._find_way)

    def sequence(self, messages: list[Message], tools: Tools, trained: list[int]) -> TokenSequence | None:
        """None where the chat has to be read turn by turn."""
        kinds = [self._kind(message) for message in messages]
        if not self._header_ids or any("prefill" in message or "thinks" in message for message in messages):
            return None
        if self._text.reasoning.is_off and any(isinstance(k, _Reply) and (k.has_field or k.has_tags) for k in kinds):
            return None
        ask = self._way_for(_shape(kinds), bool(tools))
        return None if ask is None else self._read(messages, tools, trained, ask)

    def _kind(self, message: Message) -> _Kind:
        if message["role"] != "assistant":
            return str(message["role"])
        content, reasoning = message["content"], self._text.reasoning
        has_tags = reasoning.open_tag in content or reasoning.close_tag in content
        has_text = bool(content.rpartition(reasoning.close_tag)[2].strip())
        return _Reply(has_text, "tool_calls" in message, bool(message.get("reasoning_content")), has_tags)

    def _find_way(self, shape: tuple[_Kind, ...], has_tools: bool) -> bool | None:
        """Whether to render with a generation prompt, or None if neither way is right."""
        messages, tools = [self._example(kind) for kind in shape], probes.TOOLS if has_tools else None
        trained = [index for index in _replies(messages) if index]
        try:
            expected, *others = self._turn_by_turn(messages, tools, trained)
        except RowError:
            return None
        for ask in () if others else (True, False):
            try:
                found = self._read(messages, tools, trained, ask)
            except RowError:
                continue
            if found and np.array_equal(found.ids, expected.ids) and np.array_equal(found.trained, expected.trained):
                return ask
        return None

    def _example(self, kind: _Kind) -> Message:
        if isinstance(kind, str):
            return _BY_ROLE[kind]
        reply, reasoning = dict(probes.CALL if kind.has_calls else probes.REPLY), self._text.reasoning
        reply["content"] = probes.ANSWER if kind.has_text else ""
        if kind.has_field:
            reply |= {"reasoning_content": probes.REASONING, "thinking": probes.REASONING}
        if kind.has_tags:
            reply["content"] = reasoning.opening + probes.REASONING + reasoning.closing + reply["content"]
        return reply

    def _read(self, messages: list[Message], tools: Tools, trained: list[int], ask: bool) -> TokenSequence | None:
        replies, ending = _replies(messages), self._text.markers.ending
        opening, *pieces = self._text.renderer.render(messages, tools, ask=ask).split(self._header)
        if ask and (not pieces or pieces.pop()):  # a row can change the header, as SmolLM3's /no_think does
            return None
        if len(pieces) != len(replies):  # such as where a message quotes the header
            return None
        pieces[-1] = ending(messages[-1]).end(pieces[-1])
        stops = [ending(messages[index]).stop for index in replies]
        for index, piece, stop in zip(replies, pieces, stops, strict=True):
            if stop not in self._stop_ids or stop not in piece or stop in messages[index]["content"]:
                return None
            if self._text.lost_of(messages[index], piece.partition(stop)[0]):
                return None
        text = self._header.join([opening, *pieces])
        self._text.check_context([message for message in messages if message["role"] != "assistant"], tools, text)
        wanted = set(trained)
        return self._masked(self._encode(text), stops, [index in wanted for index in replies])

    def _masked(self, ids: Ids, stops: list[str], are_trained: list[bool]) -> TokenSequence | None:
        """None where a token spans the start or the end of a reply."""
        data, mask, end = ids.tobytes(), np.zeros(len(ids), bool), 0
        for stop, is_trained in zip(stops, are_trained, strict=True):
            start = _end_of(self._header_ids, data, end)
            end = start and _end_of(np.int32(self._stop_ids[stop]).tobytes(), data, start)
            if not end:
                return None
            mask[start:end] = is_trained
        return TokenSequence(ids, mask) if end == len(ids) else None


def _replies(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _shape(kinds: list[_Kind]) -> tuple[_Kind, ...]:
    """The chat without the stretches that show no new run of three turns, so that a long chat has a short shape."""
    kept: list[_Kind] = []
    seen: set[tuple[_Kind, ...]] = set()
    lengths: dict[tuple[_Kind, ...], int] = {}  # where each pair of turns ended, since the latest new run
    for kind in kinds:
        kept.append(kind)
        if (run := tuple(kept[-3:])) not in seen:
            seen.add(run)
            lengths.clear()
        if (length := lengths.setdefault(run[-2:], len(kept))) < len(kept):
            del kept[length:]
            lengths = {pair: end for pair, end in lengths.items() if end <= length}
    return tuple(kept)


def _end_of(pattern: bytes, ids: bytes, start: int) -> int:
    """The index after the first match from `start` on, or 0. Searching bytes is far quicker than NumPy."""
    place = ids.find(pattern, 4 * start)
    while place > 0 and place % 4:
        place = ids.find(pattern, place + 1)
    return 0 if place < 0 else (place + len(pattern)) // 4
