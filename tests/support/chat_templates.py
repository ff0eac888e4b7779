"""Real chat templates, as TRL installs them, on a byte tokenizer that has each one's control tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from tokenizers import AddedToken

from burnish.cli.check import _marked
from burnish.config.loading import load_config
from burnish.data.conversation import Conversation
from burnish.data.template import Template

from support import tiny

_TRL = Path(find_spec("trl").origin).parent  # importing it takes seconds
SOURCES = {
    file.stem: file.read_text(encoding="utf-8")
    for file in sorted(_TRL.glob("chat_templates/*.jinja"))
    if "training" not in file.stem
}
_CONTROL = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
    r"|</?(?:think|assistant|tool_call|tool_response|arg_key|arg_value)>"
)
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "A sum."}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": _PARAMETERS}}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(*arguments, content="", **more):
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"x": text}}} for text in arguments]
    return turn("assistant", content, tool_calls=calls, **more)


def tokenizer_for(source):
    tokenizer = tiny.make_tokenizer(source)
    tokenizer.add_tokens([AddedToken(token, special=True) for token in sorted(set(_CONTROL.findall(str(source))))])
    return tokenizer


def template_on(tokenizer, **keys):
    return Template(
        tokenizer, load_config({"model": "tiny", "data": "unused", **keys}).prompting, frozenset([tiny.EOS])
    )


@cache
def real(name):
    return template_on(tokenizer_for(SOURCES[name]))


def replies_of(group):
    """Each trained stretch as (the ids before it, its ids)."""
    found = []
    for sequence in group:
        edges = np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False))
        ids = sequence.ids.tolist()
        found += [(ids[:start], ids[start:stop]) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
    return found


def shown(template, messages, tools=None):
    return [_marked(sequence, template) for sequence in template.dialogue(Conversation(messages, tools))]
