"""Text to token ids. A chat template writes the special tokens, so the tokenizer adds none."""

from functools import lru_cache
from typing import Any

import numpy as np

from burnish.config.text import is_unicode
from burnish.data.errors import RowError
from burnish.data.groups import Ids
from burnish.data.tree import shared_length

MOST_TOKENISED_BYTES = 4_000_000  # tokenising takes about 170 times a text's size in memory


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        tokenizer("")  # turns off any padding or truncation that the backend was saved with
        self._encode_context = lru_cache(16)(self.encode)

    def encode(self, text: str) -> Ids:
        if not is_unicode(text):
            raise RowError("the text has half of a surrogate pair, such as \\ud83d. Repair or remove it")
        if len(text.encode()) > MOST_TOKENISED_BYTES:
            raise RowError(f"its text has over {MOST_TOKENISED_BYTES:,} bytes, too much to tokenise at once. Split it")
        if self._backend is not None:  # without the offsets that Transformers asks it for
            return np.array(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)
        return np.array(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)

    def encode_after(self, before: str, text: str) -> Ids:
        """A text that continues another. Encoded alone, it would gain a space under SentencePiece's tokenizers."""
        for context in (before[-64:], "0", "\n"):  # the first that shares no token with the text
            start, whole = self._encode_context(context), self.encode(context + text)
            if shared_length(start, whole) == len(start):
                return whole[len(start) :]
        return self.encode(text)
