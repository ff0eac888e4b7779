"""Conversations in which a test plays the model."""

from burnish.data.chat_history import ChatHistory
from burnish.data.conversation import Conversation

from support.chat_templates import TOOLS, turn


def written(template, messages, tools=TOOLS):
    """The ids that the template would have the model sample for the last message."""
    [sequence] = template.dialogue(Conversation(messages, tools), first=len(messages) - 1)
    return sequence.ids[sequence.trained].tolist()


def spelled(template, text):
    """A token for each character: not what the text encodes to, if it has "ab" or a control token."""
    return [token for character in text for token in template.encode(character).tolist()]


def result(reply, content="3", place=0):
    called = reply.message["tool_calls"][place]
    return turn("tool", content, name=called["function"]["name"], tool_call_id=called["id"])


class Chat:
    def __init__(self, template, tools=TOOLS, messages=None):
        self.template, self.tools, self.history = template, tools, ChatHistory(template)
        self.messages = messages or [turn("user", "Sum?")]
        self.sampled = []  # the last reply's ids, after its context's

    def context(self, *new):
        self.messages += new
        return self.history.context(self.messages, self.tools)

    def text(self, *new):
        return self.template.decode(self.context(*new), special=True)

    def say(self, *parts, stop=()):
        """Each part is a text to encode, or ids."""
        ids = [i for part in parts for i in (self.template.encode(part).tolist() if isinstance(part, str) else part)]
        context = self.context()
        reply = self.history.record(self.messages, self.tools, context, ids, stop)
        self.messages.append(reply.message)
        self.sampled = [*context.tolist(), *ids]
        return reply

    def added(self, *new):
        """The text that follows the sampled ids in the next context. None on a branch."""
        ids = self.context(*new).tolist()
        if ids[: len(self.sampled)] == self.sampled:
            return self.template.decode(ids[len(self.sampled) :], special=True)
        return None
