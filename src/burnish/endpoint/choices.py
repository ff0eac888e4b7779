"""One choice of a response, whole or in chunks."""

import json
import re
from collections.abc import Callable
from functools import cache
from itertools import starmap
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from burnish.data.conversation import Message
from burnish.data.groups import Ids
from burnish.data.reply_parser import Reply, ReplyParser, grammar_of
from burnish.data.template import Template
from burnish.data.text_stream import TextStream, UpToStop
from burnish.endpoint.requests import ChatRequest
from burnish.sampling.samples import Sample, TopLogprobs

Json = dict[str, Any]
Token = tuple[int, float, TopLogprobs]

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Spelling:
    """Single tokens as text, and as bytes, which may be only a part of a character."""

    def __init__(self, template: Template) -> None:
        self.template, self._before = template, template.encode("a").tolist()
        self.bytes_of = cache(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        text = TextStream(self.template, self._before).add([token], final=True)
        piece = self.template.tokenizer.convert_ids_to_tokens(token) or ""
        if "\ufffd" in text and (byte := re.fullmatch(r"<0x(\w\w)>", piece)):
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")


def _tokens_of(sample: Sample) -> list[Token]:
    return list(zip(sample.ids, sample.logprobs, sample.top_logprobs or [[]] * len(sample.ids), strict=True))


class ChatChoice:
    """`send` takes its chunks, if it is streamed. Calls are sent when the reply is complete."""

    def __init__(
        self, index: int, request: ChatRequest, spelling: Spelling, send: Callable[[Json], None] | None
    ) -> None:
        self._index, self._spelling, self._send = index, spelling if request.logprobs else None, send
        self._most_calls = None if request.parallel_tool_calls else 1
        self._sent = {"reasoning_content": 0, "content": 0}
        self._tokens_sent = 0
        self._opening: Json = {"role": "assistant", "content": ""}

    def on_token(self, parser: ReplyParser, *token: Any) -> None:
        delta = parser.add(token[:1])
        if delta or self._spelling or self._opening:
            self._send_delta(delta, [token])

    def finish(self, sample: Sample, reply: Reply) -> Json:
        message = _as_openai(reply.message, self._most_calls)
        reason = "length" if sample.truncated else "tool_calls" if "tool_calls" in message else "stop"
        if not self._send:
            logprobs = self._logprobs(_tokens_of(sample))
            return {"index": self._index, "message": message, "logprobs": logprobs, "finish_reason": reason}
        delta = {name: rest for name, sent in self._sent.items() if (rest := reply.message.get(name, "")[sent:])}
        if "tool_calls" in message:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(message["tool_calls"])]
        self._send_delta(delta, _tokens_of(sample)[self._tokens_sent :] if self._spelling else [])
        return {"index": self._index, "delta": {}, "logprobs": None, "finish_reason": reason}

    def _send_delta(self, delta: Json, tokens: list[Any]) -> None:
        assert self._send
        if self._opening:  # a chunk of its own, as OpenAI's client counts the log-probs of the first one twice
            self._send({"index": self._index, "delta": self._opening, "logprobs": None, "finish_reason": None})
        self._opening, self._tokens_sent = {}, self._tokens_sent + len(tokens)
        self._sent = {name: sent + len(delta.get(name, "")) for name, sent in self._sent.items()}
        self._send({"index": self._index, "delta": delta, "logprobs": self._logprobs(tokens), "finish_reason": None})

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if not (spelling := self._spelling):
            return None

        def entry(token: int, logprob: float) -> Json:
            spelled = {"token": spelling.text_of(token), "bytes": list(spelling.bytes_of(token))}
            return spelled | {"logprob": max(logprob, _LEAST_LOGPROB)}

        entries = [entry(token, own) | {"top_logprobs": list(starmap(entry, top))} for token, own, top in tokens]
        return {"content": entries}


def _as_openai(message: Message, most_calls: int | None) -> Json:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"][:most_calls]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or None, "tool_calls": calls}


class TextChoice:
    """Of /v1/completions. `echoed` comes before its text."""

    def __init__(
        self, index: int, spelling: Spelling, prompt: Ids, stop: tuple[str, ...], has_logprobs: bool, echoed: str
    ) -> None:
        self._index, self._spelling, self._has_logprobs, self._echoed = index, spelling, has_logprobs, echoed
        self._stream, self._up_to_stop = TextStream(spelling.template, prompt[-4:].tolist()), UpToStop(stop)
        self._unwritten = grammar_of(spelling.template).unwritten
        self._length = self._tokens_sent = 0

    def chunk(self, tokens: list[Any], reason: str | None = None) -> Json:
        text, offsets = "", []
        for token, *_ in tokens:
            offsets.append(self._length + len(text))
            text += "" if token in self._unwritten else self._stream.add([token])
        text += self._stream.add([], final=True) if reason else ""
        self._length, self._tokens_sent = self._length + len(text), self._tokens_sent + len(tokens)
        text, self._echoed = self._echoed + self._up_to_stop.add(text, final=bool(reason)), ""
        logprobs = self._logprobs(tokens) | {"text_offset": offsets} if self._has_logprobs else None
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def finish(self, sample: Sample) -> Json:
        return self.chunk(_tokens_of(sample)[self._tokens_sent :], "length" if sample.truncated else "stop")

    def _logprobs(self, tokens: list[Token]) -> Json:
        text_of = self._spelling.text_of
        return {
            "tokens": [text_of(token) for token, _, _ in tokens],
            "token_logprobs": [logprob for _, logprob, _ in tokens],
            "top_logprobs": [
                {text_of(other): max(logprob, _LEAST_LOGPROB) for other, logprob in [*top, (token, own)]}
                for token, own, top in tokens
            ],
        }
