"""A whole chat from one rendering and one call of the tokenizer, so that it costs its length and not its square."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from burnish.data import probes
from burnish.data.conversation import Message, Tools
from burnish.data.errors import RowError
from burnish.data.groups import Group, Ids, TokenSequence, tokens_of
from burnish.data.lost_content import MODE_FLAG
from burnish.data.tree import shared_length
from burnish.data.turn_by_turn import TurnByTurn

_BY_ROLE = {message["role"]: message for message in (probes.SYSTEM, probes.DEVELOPER, probes.USER, probes.TOOL)}


class _Reply(NamedTuple):
    """What a template may treat differently in an assistant's turn."""

    has_text: bool
    has_calls: bool
    has_field: bool
    has_tags: bool
    is_padded: bool  # with white space, which some templates trim only in earlier turns


_Kind = _Reply | str  # of a turn: any other is known by its role
_Way = Callable[[list[Message], Tools, list[int], int | None], Group]


class OnePass:
    """Replies are found by the template's header. A way of doing so is trusted only for chats of a shape on which it
    gives what `TurnByTurn` gives, which is tried once for each shape on a made-up chat."""

    def __init__(self, plain: TurnByTurn) -> None:
        self._plain, self._text, self._encode = plain, plain.text, plain.encoder.encode
        markers = plain.text.markers
        self._header, self._bare_header = markers.header, markers.bare_header
        before = markers.prompt.removesuffix(self._header)
        bare_length = self._header.find(self._bare_header) + len(self._bare_header)
        ids, bare = self._encode(markers.prompt), self._encode(before + self._header[:bare_length])
        start = shared_length(self._encode(before), ids)
        self._header_ids, self._bare_header_ids = ids[start:], ids[start : shared_length(bare, ids)]
        self._reads_flags = any(map(MODE_FLAG.search, plain.text.renderer.dated.values()))
        self._way_for = lru_cache(4096)(self._find_way)

    def read(self, messages: list[Message], tools: Tools, trained: list[int], max_length: int | None) -> Group:
        """Empty where the chat has to be read turn by turn."""
        if not len(self._header_ids) or self._text.is_templated(messages) or any(map(self._has_own_prompt, messages)):
            return []
        way = self._way_for(_shape([self._kind(message) for message in messages]), bool(tools))
        return way(messages, tools, trained, max_length) if way else []

    def _has_own_prompt(self, message: Message) -> bool:
        if message["role"] != "assistant":
            return self._reads_flags and bool(MODE_FLAG.search(message["content"]))
        if self._text.reasoning.is_off and (message.get("reasoning_content") or self._has_tags(message)):
            return True
        return "prefill" in message or "thinks" in message

    def _has_tags(self, reply: Message) -> bool:
        return self._text.reasoning.open_tag in reply["content"] or self._text.reasoning.close_tag in reply["content"]

    def _kind(self, message: Message) -> _Kind:
        if message["role"] != "assistant":
            return str(message["role"])
        content, has_field = message["content"], bool(message.get("reasoning_content"))
        has_text = bool(content.rpartition(self._text.reasoning.close_tag)[2].strip())
        return _Reply(has_text, "tool_calls" in message, has_field, self._has_tags(message), content != content.strip())

    def _find_way(self, shape: tuple[_Kind, ...], has_tools: bool) -> _Way | None:
        messages, tools = [self._example(kind) for kind in shape], probes.TOOLS if has_tools else None
        trained = [index for index in _replies(messages) if index]
        try:
            expected = tokens_of(self._plain.read(messages, tools, trained))
        except RowError:
            return None
        ways: list[_Way] = [partial(self._as_one, True), partial(self._as_one, False), self._from_last_prompt]
        for way in ways:
            with suppress(RowError):
                if tokens_of(way(messages, tools, trained, None)) == expected:
                    return way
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
        if kind.is_padded:
            reply["content"] = f" {reply['content']}\n"
        return reply

    def _as_one(self, ask: bool, messages: list[Message], tools: Tools, trained: list[int], _: int | None) -> Group:
        """For a template that only appends. With `ask`, it also shows that this row's header is the usual one."""
        replies, ending = _replies(messages), self._text.markers.ending
        opening, *pieces = self._text.renderer.render(messages, tools, ask=ask).split(self._header)
        if ask and (not pieces or pieces.pop()):
            return []
        if len(pieces) != len(replies):  # such as where a message quotes the header
            return []
        pieces[-1] = ending(messages[-1]).end(pieces[-1])
        stops = [ending(messages[index]).stop for index in replies]
        for index, piece, stop in zip(replies, pieces, stops, strict=True):
            if not stop or stop not in piece or stop in messages[index]["content"]:
                return []
            if self._text.lost_of(messages[index], piece.partition(stop)[0]):
                return []
        text = self._header.join([opening, *pieces])
        self._text.check_context([message for message in messages if message["role"] != "assistant"], tools, text)

        ids, wanted = self._encode(text), set(trained)
        data, mask, end = ids.tobytes(), np.zeros(len(ids), bool), 0
        for index, stop in zip(replies, stops, strict=True):
            start = _end_of(self._header_ids, data, end)
            end = start and _end_of(np.int32(self._plain.stop_ids[stop]), data, start)
            if not end:  # a token spans the start or the end of a reply
                return []
            mask[start:end] = index in wanted
        return [TokenSequence(ids, mask)] if end == len(ids) else []

    def _from_last_prompt(
        self, messages: list[Message], tools: Tools, trained: list[int], max_length: int | None
    ) -> Group:
        """For a template that writes the last reply otherwise than earlier ones, as Qwen3's does.
        Each prompt is a start of the last one, and each reply is rendered alone."""
        replies, text = _replies(messages), self._text.renderer.render(messages[:-1], tools, ask=True)
        if not len(self._bare_header_ids) or text.count(self._bare_header) != len(replies):
            return []
        self._text.check_context(messages[:-1], tools, text)
        ids, rest = self._encode(text), self._header_ids[len(self._bare_header_ids) :]
        data, ends, end = ids.tobytes(), {}, 0
        for index in replies:
            if not (end := _end_of(self._bare_header_ids, data, end)):
                return []
            ends[index] = end
        if not np.array_equal(ids[end:], rest):
            return []
        exchanges = ((np.append(ids[: ends[i]], rest), self._plain.alone(messages[i], tools)) for i in trained)
        return self._plain.chained(exchanges, [messages[index] for index in trained], tools, max_length)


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
    if len(kept) < len(kinds) and "user" in kept:  # a template may treat the latest of the earlier replies apart
        first, last = kept.index("user"), len(kept) - 1 - kept[::-1].index("user")
        kept[first:last] *= 2
    return tuple(kept)


def _end_of(wanted: Ids | np.int32, ids: bytes, start: int) -> int:
    """The index after the first match from `start` on, or 0. Searching bytes is far quicker than NumPy."""
    pattern = wanted.tobytes()
    place = ids.find(pattern, 4 * start)
    while place > 0 and place % 4:
        place = ids.find(pattern, place + 1)
    return 0 if place < 0 else (place + len(pattern)) // 4
