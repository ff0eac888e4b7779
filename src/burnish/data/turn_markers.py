"""How a chat template opens and ends an assistant's turn."""

import re
from dataclasses import dataclass

from burnish.data import probes
from burnish.data.conversation import Message
from burnish.data.renderer import Renderer

_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)  # a tag is one, whether or not it is a token


def shared_start(first: str, second: str) -> str:
    """The text that both start with, in whole tags and words."""
    for one, other in zip(_UNIT.finditer(first), _UNIT.finditer(second), strict=False):
        if one[0] != other[0]:
            return first[: one.start()]
    return min(first, second, key=len)


@dataclass(frozen=True)
class Ending:
    stop: str  # the token that the model stops on
    is_written: bool  # by the template, at the end of a conversation

    def end(self, reply: str) -> str:
        """The reply up to its stop token. An earlier one is a quotation."""
        if self.is_written and self.stop in reply:
            reply = reply.rpartition(self.stop)[0]
        return reply + self.stop


class TurnMarkers:
    """`controls` are the tokenizer's added tokens, and `stops` those that are known to end a reply."""

    def __init__(self, renderer: Renderer, controls: set[str], stops: set[str], eos: str, bos: str) -> None:
        self._controls, self._known, self._eos, self._bos = controls, stops, eos, bos
        self.prompt, unasked = renderer.probe([probes.USER], ask=True), renderer.probe([probes.USER])
        after_question = self.prompt.partition(probes.QUESTION)[2]
        self.header = self.prompt.removeprefix(shared_start(self.prompt, unasked)) or after_question
        self.writes_bos = bool(bos) and self.prompt.startswith(bos)

        self.closing = renderer.probe([probes.USER, probes.REPLY]).partition(probes.ANSWER)[2]
        history = renderer.probe([probes.USER, probes.REPLY, probes.USER], ask=True)
        earlier, _, later = history.partition(probes.ANSWER)
        between = later.partition(probes.QUESTION)[0]
        self._reply = self._reply_ending(between, after_question)
        self.before_stop = self.closing.partition(self._reply.stop)[0] if self._reply.is_written else ""
        called, answered = (
            renderer.probe([probes.USER, probes.CALL, *result], probes.TOOLS).partition(probes.ARGUMENT)[2]
            for result in ([], [probes.TOOL])
        )
        self._call = self._call_ending(called, answered)
        self.stops = stops | {self._reply.stop, self._call.stop} - {""}
        if "ipython" in answered:  # Llama's models end a call with this token, which their templates seldom write
            self.stops |= controls & {"<|eom_id|>"}

        # What shows that a text is rendered already: how conversations start, and how each reply does.
        starts = (self.prompt, renderer.probe([probes.SYSTEM, probes.USER]), between.removeprefix(self.closing))
        first_units = (_UNIT.match(start.removeprefix(bos).lstrip()) for start in starts)
        self._starts = tuple(unit[0] for unit in first_units if unit)
        common = shared_start(after_question, earlier.partition(probes.QUESTION)[2])
        self.bare_header = common[max(0, len(after_question) - len(self.header)) :].strip()
        self._has_controls = bool(self._controls_in(self.bare_header))
        self._after_question, self._user_end = after_question, after_question.removesuffix(self.header).strip()

    def ending(self, reply: Message) -> Ending:
        return self._call if "tool_calls" in reply else self._reply

    def split_stop(self, text: str) -> tuple[str, str]:
        """A reply without the stop tokens at its end, and the first of them."""
        found = ""
        while stop := next((stop for stop in self.stops if text.rstrip().endswith(stop)), ""):
            text, found = text.rstrip().removesuffix(stop), stop
        return text, found

    def is_templated(self, text: str) -> bool:
        header = self.bare_header
        starts = text.removeprefix(self._bos).lstrip().startswith(self._starts)
        asks = bool(header) and text.rstrip().endswith((header, self.header.rstrip()))
        if not self._has_controls:  # plain words, such as "Assistant:", also occur in a transcript that is asked about
            return starts and asks
        if asks:  # DeepSeek's start with their system text, unmarked
            return any(start in text.rpartition(header)[0] for start in self._starts)
        return starts and (header in text or self._is_unasked(text))

    def with_header(self, prompt: str) -> str:
        """A templated prompt, which may have been rendered without its generation prompt."""
        if not self._is_unasked(prompt):
            return prompt
        return prompt.rstrip() + self._after_question.lstrip().removeprefix(self._user_end)

    def without_header(self, reply: str) -> str:
        """The reply to such a prompt has the header instead."""
        reply = reply.removeprefix(self._bos)
        if not reply.lstrip().startswith(self.bare_header):
            return reply
        return reply.lstrip().removeprefix(self.bare_header).lstrip("\n")

    def _is_unasked(self, prompt: str) -> bool:
        return bool(self._user_end) and prompt.rstrip().endswith(self._user_end)

    def _reply_ending(self, between: str, after_question: str) -> Ending:
        """`between` is what separates a reply from the next question."""
        closing = self.closing
        if not closing.strip():  # GLM's models stop by opening the next turn
            return self._next_turn(between)
        controls = self._controls_in(closing)
        if not controls:
            return Ending(self._eos, False)
        if after_question and closing.endswith(after_question):  # the template always asks for one more reply
            return Ending(controls[0], True)
        if known := [index for index, token in enumerate(controls) if token in self._known]:
            controls = controls[: known[0] + 1]
        # Phi ends a turn with <|end|>, and only the whole conversation with EOS.
        return Ending([token for token in controls if token in between or token == controls[0]][-1], True)

    def _call_ending(self, closing: str, followed: str) -> Ending:
        """Of the text after a call's argument, without a result and with one."""
        if not self._reply.is_written:
            return self._reply if self.closing.strip() else self._next_turn(followed.removeprefix(closing))
        controls = self._controls_in(closing)
        return self._reply if self._reply.stop in controls or not controls else Ending(controls[-1], True)

    def _next_turn(self, text: str) -> Ending:
        controls = self._controls_in(text)
        return Ending(controls[0] if controls and text.lstrip().startswith(controls[0]) else self._eos, False)

    def _controls_in(self, text: str) -> list[str]:
        present = sorted((token for token in self._controls if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, present)), text) if present else []
