"""Environments for multi-turn runs, and a sampler that says what a test tells it to."""

import zlib

import burnish
from burnish.sampling.builtin import TreeSampler

from support import tiny

# As Qwen3's does, it opens a reply with something that it leaves out of earlier ones, so every turn branches.
FORGETFUL = tiny.TEMPLATE.replace("{% if enable_thinking %}<think>{% endif %}", "<think></think>")


class Echo(burnish.Env):
    """Its observations, its rewards and its number of turns all depend on the replies."""

    def reset(self, **row):
        self.turns = 0

    def step(self, reply):
        self.turns, code = self.turns + 1, zlib.crc32(reply.encode())
        return burnish.Step(f"got {code % 1000}", reward=code % 97 / 97, done=self.turns >= 2 + code % 2)


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def say(monkeypatch, *replies):
    """Each episode's turns are these texts, and then the last again. They are a token a byte, and have no log-probs."""
    tokenizer = tiny.make_tokenizer()

    def step(_, requests):
        for request in requests:
            turn = tokenizer.decode(request.sample.prompt).count("</s>a:") - 1
            text = replies[min(turn, len(replies) - 1)]
            for token in [*tokenizer.encode(text, add_special_tokens=False), tiny.EOS]:
                if not request.sample.finished:
                    request.append(token, -1.0)

    monkeypatch.setattr(TreeSampler, "step", step)
