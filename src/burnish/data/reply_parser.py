"""Sampled tokens to an assistant's message: its reasoning, its text and its tool calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from burnish.data import probes
from burnish.data.call_arguments import UNREADABLE, cast_arguments
from burnish.data.call_formats import FORMATS, CallFormat
from burnish.data.control_tokens import ControlTokens
from burnish.data.conversation import Message, Tools
from burnish.data.errors import RowError
from burnish.data.template import Template
from burnish.data.text_stream import TextStream, UpToStop

# Noncharacters. The first comes before each control token that was sampled as one: spelled out, it delimits nothing.
_SAMPLED, _START = "\ufdd1", "\ufdd2"
_UNMARKED = str.maketrans("", "", _SAMPLED + _START)
_TAG = re.compile(r"</?\w+>|<\|\w+\|?>|<\w+\|>|\[/?[A-Z_]+\]")
_HEADER_TOKENS = 24  # enough for the end of a generation prompt, even at a token for each byte


@dataclass(frozen=True)
class Reply:
    message: Message  # with `reasoning_content` and `tool_calls` where it has any
    text: str  # as sampled, without the token that ended it
    errors: tuple[str, ...] = ()  # one for each malformed call, whose text is part of the message's content
    has_thought: bool = False  # even if that was empty
    ends_in_thought: bool = False


class Grammar:
    """What a template's replies look like, as Transformers' response templates."""

    def __init__(self, template: Template, controls: ControlTokens, calls: CallFormat | None) -> None:
        self.template, self.controls, self.calls = template, controls, calls
        reasoning, markers, tokenizer = template.text.reasoning, template.text.markers, template.tokenizer
        self.thinking = (calls and calls.thinking) or (reasoning.open_tag, reasoning.close_tag)
        self.unwritten = {*template.stop_ids, tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id}
        content: dict[str, Any] = {"repeats": True}
        framing = [re.escape(self.marked(token)) for token in controls.pattern.findall(markers.before_stop)]
        framing += [self.pattern(calls.framing)] if calls and calls.framing else []
        if framing:
            content["close_pattern"] = "|".join(framing)
        opening, closing = map(self.marked, self.thinking)
        thought = {"open": opening, "close": closing, "repeats": True}
        fields: dict[str, Any] = {"content": content, "reasoning_content": thought}
        self.without_calls: dict[str, Any] = {"start_anchor": _START, "fields": fields}
        self.with_calls = self.without_calls
        if calls:
            call = {
                "open_pattern": f"(?P<opening>{self.pattern(calls.opening)})",
                **({"close": self.marked(calls.closing)} if calls.closing else {}),
                "content_args": {"strip": False},
                "transform": ["{opening}", "{content}"],
                "repeats": True,
            }
            self.with_calls = {"start_anchor": _START, "fields": fields | {"call": call}}

    def marked(self, text: str) -> str:
        return self.controls.pattern.sub(rf"{_SAMPLED}\g<0>", text)

    def pattern(self, source: str) -> str:
        return _TAG.sub(lambda tag: re.escape(self.marked(tag[0])), source).replace("^", _START)


@lru_cache(8)
def grammar_of(template: Template) -> Grammar:
    """Its `calls` are in the format that reads back a call as the template writes it, if any does."""
    controls = ControlTokens(template)
    try:
        written = template.encode(template.text.alone(probes.CALL, probes.TOOLS)).tolist()
    except RowError:
        written = []
    for calls in FORMATS.values():
        grammar = Grammar(template, controls, calls)
        parser = ReplyParser(grammar, [], probes.TOOLS)
        parser.add(written, final=True)
        found = parser.reply().message.get("tool_calls", ())
        if [call["function"] for call in found] == [probes.CALL["tool_calls"][0]["function"]]:
            return grammar
    return Grammar(template, controls, None)


class ReplyParser:
    """Reads one reply, whole or as it is sampled. Calls are looked for only where there are `tools`.
    The message ends before any of the `stop` strings, as in OpenAI's API."""

    def __init__(
        self, grammar: Grammar, context: Any, tools: Tools, stop: Sequence[str] = (), prefill: str = ""
    ) -> None:
        self._grammar, self._tools = grammar, tools
        self._parser = ResponseParser(grammar.with_calls if tools else grammar.without_calls, prefix="")
        self._stream, self._up_to_stop = TextStream(grammar.template), UpToStop(stop)
        self._text, self._passed = "", 0  # as sampled, and how much of that the parser has had
        self._control_starts: list[int] = []  # the places in it of those that the parser has not had
        self._parts = {"reasoning_content": "", "content": ""}
        self._spaces = dict(self._parts)  # which are kept only if text follows
        self._written_calls: list[tuple[str, int]] = []  # each with the length of the content before it
        self._calls: list[dict[str, Any]] = []
        self._errors: list[str] = []
        self._has_thought = self._ends_in_thought = False

        # The prompt may have opened a thought, or begun the reply.
        tail = grammar.template.decode(context[-_HEADER_TOKENS - len(prefill.encode()) :], special=True)
        _, opening, thought = tail.rpartition(grammar.thinking[0])
        is_thinking = opening and thought.strip() in prefill and grammar.thinking[1] not in thought
        self._take(self._parser.feed(_START + grammar.marked(opening + thought if is_thinking else prefill)))

    def add(self, ids: Sequence[int], *, final: bool = False) -> dict[str, str]:
        """Returns what these tokens add to `reasoning_content` and `content`."""
        before, by_id = {name: len(part) for name, part in self._parts.items()}, self._grammar.controls.by_id
        known = len(self._text)
        for control, run in groupby((token for token in ids if token not in self._grammar.unwritten), by_id.get):
            if control is None:
                self._text += self._stream.add(list(run))
                continue
            for token in run:
                self._text += self._stream.add([], final=True)
                self._control_starts.append(len(self._text))
                self._text += control
                self._stream = TextStream(self._grammar.template, [token])
        self._text += self._stream.add([], final=True) if final else ""
        self._take(self._parser.feed(self._marked(self._up_to_stop.add(self._text[known:], final=final))))
        if final:
            self._take(self._parser.finalize()[1], is_closed=False)
            self._read_calls()
        return {name: part[before[name] :] for name, part in self._parts.items() if len(part) > before[name]}

    def reply(self, call_ids: str = "") -> Reply:
        """After the final `add`. `call_ids` are the first characters of each call's id."""
        message: Message = {"role": "assistant", "content": ""} | {name: p for name, p in self._parts.items() if p}
        if self._calls:
            # Mistral's templates demand nine characters.
            ids = (f"{call_ids[: 9 - len(str(place))]}{place}" for place in range(len(self._calls)))
            message["tool_calls"] = [{"id": next(ids), "type": "function", "function": call} for call in self._calls]
        return Reply(message, self._text, tuple(self._errors), self._has_thought, self._ends_in_thought)

    def _marked(self, text: str) -> str:
        """The next stretch of the text, with its sampled control tokens marked."""
        start, self._passed = self._passed, self._passed + len(text)
        places = [place - start for place in self._control_starts if place < self._passed]
        del self._control_starts[: len(places)]
        pieces = (text[begin:end] for begin, end in zip([0, *places], [*places, len(text)], strict=True))
        return _SAMPLED.join(piece.translate(_UNMARKED) for piece in pieces)

    def _take(self, events: list[dict[str, Any]], *, is_closed: bool = True) -> None:
        """`is_closed` is false for the regions that only the reply's end closes."""
        for event in events:
            kind, field = event["type"], event["field"]
            if field == "reasoning_content":
                self._has_thought, self._ends_in_thought = True, not (is_closed and kind == "region_close")
            if kind == "region_chunk" and field in self._parts:
                self._write(field, event["text"].translate(_UNMARKED))
            elif kind == "region_close" and field == "call":
                opening, body = event["value"]
                self._keep_calls(opening, body, is_closed)

    def _keep_calls(self, opening: str, body: str, is_closed: bool) -> None:
        """A call that lacks its closing tag ends where the next one opens, unless that is inside a thought."""
        assert self._grammar.calls
        bodies = [body] if self._grammar.marked(self._grammar.thinking[0]) in body else body.split(opening)
        bodies[-1] += self._grammar.calls.closing if is_closed else ""
        place = len(self._parts["content"])
        self._written_calls += [((opening + body).translate(_UNMARKED), place) for body in bodies]

    def _write(self, field: str, text: str) -> None:
        text = self._spaces[field] + text if self._parts[field] else text.lstrip()
        self._parts[field] += text.rstrip()
        self._spaces[field] = text[len(text.rstrip()) :]

    def _read_calls(self) -> None:
        # To a template, all is thought up to the closing tag, even if the model wrote no opening one.
        thought_ends = self._parts["content"].rfind(self._grammar.thinking[1])
        for text, place in self._written_calls:
            assert self._grammar.calls
            try:
                found = self._grammar.calls.read(text) if place > thought_ends else []
                calls = [{"name": name, "arguments": cast_arguments(name, given, self._tools)} for name, given in found]
            except UNREADABLE as error:
                calls = []
                self._errors.append(f"The tool call is malformed: {str(error) or 'it is nested too deeply'}.")
            self._calls += calls
            if not calls:
                self._write("content", text)
