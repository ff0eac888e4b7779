"""Keeps a template's control tokens apart from text that only spells them."""

import re
from typing import Any

import numpy as np

from burnish.data.groups import Ids
from burnish.data.template import Template

# A noncharacter, which no template treats in a special way. The digit after it says what it stands for.
ESCAPE = "\ufdd0"
_CUT, _ITSELF = f"{ESCAPE}0", f"{ESCAPE}1"
_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"  # which Burnish may write itself


class ControlTokens:
    """The special tokens, and the other added tokens that the template writes."""

    def __init__(self, template: Template) -> None:
        self._encoder = template.encoder
        written = " ".join([*template.text.renderer.dated.values(), _TAGS])
        self.by_id: dict[int, str] = {
            index: token.content
            for index, token in template.tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1 and (token.special or token.content in written)
        }
        longest_first = sorted(self.by_id.values(), key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Some tokenizers have thousands of them, which are tried only where one could start.
        starts = re.escape("".join({token[0] for token in longest_first} | {"<"}))
        self._first_characters = re.compile(f"(?=[{starts}])(?={self.pattern.pattern}).", re.DOTALL)

    def escaped(self, value: Any, *, as_text: bool) -> Any:
        """A message, or any JSON value, ready to be rendered for `encode`.
        With `as_text`, each control token that it spells is cut in two, so that the tokenizer does not find it."""
        if isinstance(value, dict):
            return {self.escaped(key, as_text=as_text): self.escaped(v, as_text=as_text) for key, v in value.items()}
        if isinstance(value, list):
            return [self.escaped(item, as_text=as_text) for item in value]
        if not isinstance(value, str):
            return value
        value = value.replace(ESCAPE, _ITSELF)
        return self._first_characters.sub(rf"\g<0>{_CUT}", value) if as_text else value

    def encode(self, text: str, after: str = "") -> Ids:
        """The rendering of escaped messages. It may continue the text `after`."""
        first, *rest = (piece.replace(_ITSELF, ESCAPE) for piece in text.split(_CUT))
        start = self._encoder.encode_after(after, first) if after else self._encoder.encode(first)
        return np.concatenate([start, *(self._encoder.encode_after("\n", piece) for piece in rest)])
