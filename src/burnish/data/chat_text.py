"""The text of prompts and replies. A reply is what the model should write after its prompt, up to its stop token."""

from burnish.data import probes
from burnish.data.conversation import Conversation, Message, Tools
from burnish.data.errors import RowError
from burnish.data.lost_content import context_parts, first_lost, reply_parts
from burnish.data.reasoning import Reasoning
from burnish.data.renderer import NOTICES, Renderer
from burnish.data.turn_markers import TurnMarkers, shared_start

_MARK = "\U0010fffd"  # a private-use character, which no template treats in a special way
_NO_HISTORY = [probes.USER]


class ChatText:
    """Methods take messages as `prepared` returns them. `name` is what a refusal calls the template."""

    def __init__(self, renderer: Renderer, markers: TurnMarkers, reasoning: Reasoning, name: str, bos: str) -> None:
        self.renderer, self.markers, self.reasoning = renderer, markers, reasoning
        self._name, self._bos = name, bos if markers.writes_bos else ""
        self.notices: set[str] = set()

    def prepared(self, conversation: Conversation) -> list[Message]:
        """Without the markers that the template writes too, and with reasoning and names where it reads them."""
        messages, unanswered = list(conversation.messages), []
        if self._bos and messages[0]["content"].startswith(self._bos):
            messages[0] = {**messages[0], "content": messages[0]["content"].removeprefix(self._bos)}
        is_templated = self.is_templated(messages)
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                content, stop = self.markers.split_stop(message["content"])
                if stop:
                    self.notices.add("Some replies end in a stop token already, and get no second one.")
                    message = {**message, "content": content, "own_stop": stop}
                if is_templated:
                    message = {**message, "content": self.markers.without_header(message["content"])}
                messages[index], unanswered = self.reasoning.placed(message), list(message.get("tool_calls", ()))
            elif message["role"] == "tool" and unanswered:  # results come in the order of their calls
                name = unanswered.pop(0)["function"]["name"]
                messages[index] = message if "tool_call_id" in message else {"name": name, **message}
        if is_templated:
            self.notices.add("Some prompts hold the chat template already, so nothing is written around them.")
        else:
            rewrites = self.renderer.rewrites_of(messages, conversation.tools)
            self.notices.update(NOTICES[name] for name in rewrites if name in NOTICES)
        return messages

    def is_templated(self, messages: list[Message]) -> bool:
        """Whether the prompt is one text that was rendered before."""
        start = messages[0]["role"] == "system"
        if len(messages) > start + 2 or [m["role"] for m in messages[start:]] not in (["user"], ["user", "assistant"]):
            return False
        return self.markers.is_templated(messages[start]["content"])

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        last = messages[-1]
        if last["role"] != "assistant" or "prefill" not in last:
            return self._asking(messages, tools, {})
        if not last["prefill"]:
            return self._asking(messages[:-1], tools, {})
        content = last["prefill"] + _MARK
        if "<think>" in content and "</think>" not in content:  # templates know reasoning by its end
            content += "</think>"
        start = {key: value for key, value in last.items() if key not in ("tool_calls", "thinking")}
        if "<think>" in content:
            start.pop("reasoning_content", None)  # which `prepared` took from the content
        start = self.reasoning.placed({**start, "content": content})
        return "".join(self._exchange(messages[:-1], start, tools)).partition(_MARK)[0]

    def exchange(self, history: list[Message], reply: Message, tools: Tools) -> tuple[str, str]:
        """A prompt and its reply. A prefill is part of the prompt."""
        prompt, text = self._exchange(history, reply, tools)
        if not reply.get("prefill"):
            return prompt, text
        whole, start = prompt + text, self.prompt([*history, reply], tools)
        # The two differ in spaces, where the template trims what the prefill ends in.
        return start, whole[_end_of_same_text(start, whole, len(prompt)) :]

    def closed(self, messages: list[Message], tools: Tools) -> str:
        """The whole conversation, as the template closes it."""
        *history, last = messages
        if self.is_templated(messages) and last["role"] == "assistant":
            stop = self.markers.ending(last).stop
            return "".join(self._exchange(history, last, tools)) + self.markers.closing.partition(stop)[2]
        if last["role"] != "assistant":
            history, last = messages, {"content": ""}
        text = self.renderer.render(messages, tools)
        if self.lost_of(last, text):
            text = self._shielded(history, last, tools, {})
        self._refuse(self.lost_of(last, text))
        self.check_context(history, tools, text)
        return text

    def alone(self, reply: Message, tools: Tools) -> str:
        """A reply's text, at a cost that does not grow with its history."""
        if tools or self.reasoning.switch_for(reply):
            return self._exchange(_NO_HISTORY, reply, tools)[1]
        return self._reply(self.markers.prompt, _NO_HISTORY, reply, None, {})

    def lost_of(self, reply: Message, text: str) -> str | None:
        return first_lost(reply_parts(reply, self.reasoning.open_tag), text)

    def check_context(self, messages: list[Message], tools: Tools, text: str) -> None:
        self._refuse(first_lost(context_parts(messages, tools, self.reasoning.close_tag), text))

    def _asking(self, history: list[Message], tools: Tools, switch: dict[str, bool]) -> str:
        if not self.is_templated(history):
            text = self.renderer.render(history, tools, ask=True, **switch)
            self.check_context(history, tools, text)
            return text
        text = self._bos + self.markers.with_header(history[-1]["content"].removeprefix(self._bos))
        if lost := first_lost(context_parts(history[:-1], tools, self.reasoning.close_tag), text):
            raise RowError(f"the prompt holds the chat template already, without {lost}. Give the prompt as plain text")
        return text

    def _exchange(self, history: list[Message], reply: Message, tools: Tools) -> tuple[str, str]:
        if self.is_templated([*history, reply]):
            prompt = self._asking(history, tools, {})
            return prompt, self._after_templated(prompt, reply, tools)
        if switch := self.reasoning.switch_for(reply):
            self.notices.add(
                "Replies with reasoning are trained after the template's thinking prompt, which is not its default. "
                f"Set template_kwargs.{self.reasoning.switch_name}=true to use and save it for all."
            )
        prompt = self._asking(history, tools, switch)
        return prompt, self._reply(prompt, history, reply, tools, switch)

    def _reply(self, prompt: str, history: list[Message], reply: Message, tools: Tools, switch: dict[str, bool]) -> str:
        for render in (self._rendered, self._shielded):
            whole = render(history, reply, tools, switch)
            if whole.startswith(prompt):
                text = whole[len(prompt) :]
            else:  # the template rewrote the history, or it opens a reply otherwise than its prompt does
                asked = prompt
                if history is not _NO_HISTORY:
                    asked = self.renderer.render(_NO_HISTORY, tools, ask=True, **switch)
                    whole = render(_NO_HISTORY, reply, tools, switch)
                asked, text = asked.rpartition(probes.QUESTION)[2], whole.partition(probes.QUESTION)[2]
                text = self.reasoning.continuing(prompt, text.removeprefix(shared_start(asked, text)), reply)
            if (single := self.reasoning.without_empty_block(text)) != text:
                text = self.reasoning.continuing(prompt, single, reply)
            if not (lost := self.lost_of(reply, text)):
                break
        self._refuse(lost)
        ending = self.markers.ending(reply)
        text = ending.end(text)
        if "own_stop" in reply and not self.markers.header:  # with no template, the row knows best
            text = text.removesuffix(ending.stop) + reply["own_stop"]
        return text

    def _after_templated(self, prompt: str, reply: Message, tools: Tools) -> str:
        if "tool_calls" in reply or reply.get("reasoning_content"):
            return self.alone(reply, tools)
        text = reply["content"]
        if self.reasoning.is_in(reply):
            text = self.reasoning.continuing(prompt, text, reply)
        return text + reply.get("own_stop", self.markers.ending(reply).stop)

    def _rendered(self, history: list[Message], reply: Message, tools: Tools, switch: dict[str, bool]) -> str:
        return self.renderer.render([*history, reply], tools, **switch)

    def _shielded(self, history: list[Message], reply: Message, tools: Tools, switch: dict[str, bool]) -> str:
        """With the reply's tags disguised, for templates that cut out whatever is between them."""
        content = reply["content"].replace("<", f"<{_MARK}").replace(">", f"{_MARK}>")
        text = self._rendered(history, {**reply, "content": content}, tools, switch)
        return text.replace(f"<{_MARK}", "<").replace(f"{_MARK}>", ">")

    def _refuse(self, lost: str | None) -> None:
        if lost:
            raise RowError(
                f"{self._name} does not write {lost}. Change the row, or set chat_template to plain or to a file"
            )


def _end_of_same_text(start: str, whole: str, known: int) -> int:
    """Where `start` ends in `whole`, spaces aside. Both have the same first `known` characters."""
    if whole.startswith(start):
        return len(start)
    position = known
    for word in start[known:].split():
        if (found := whole.find(word, position)) < 0 or whole[position:found].strip():
            raise RowError("the chat template does not write the reply after its prefill. Remove the prefill")
        position = found + len(word)
    return len(whole) - len(whole[position:].lstrip()) if start[-1].isspace() else position
