"""What a reader makes of one row, and the lengths that it must fit."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from burnish.data.errors import Unusable
from burnish.data.fields import Fields, squeezed
from burnish.data.groups import Group, TokenSequence


@dataclass(frozen=True)
class Record:
    value: Any  # a group, a prompt, or a document's bytes
    user_texts: Sequence[str]  # what the user wrote, turn by turn. Held-out rows are chosen by it
    longest: int
    tokens: int
    trained: int = 0
    lost: int = 0  # trained tokens that were cut off
    continues: bool = False  # whether the next record is more of the same document

    @classmethod
    def of_group(cls, group: Group, user_texts: Sequence[str], uncut: Group) -> Self:
        lengths, trained = [len(sequence.ids) for sequence in group], sum(s.num_trained for s in group)
        lost = 0 if group is uncut else sum(sequence.num_trained for sequence in uncut) - trained
        return cls(group, user_texts, max(lengths), sum(lengths), trained, lost)


# Its `repr` has every setting that shapes its records, since the cache goes by that.
Reader = Callable[[Fields], Record]


@dataclass(frozen=True)
class Limits:
    max_length: int
    overlong: str  # cut or drop
    vocabulary: int

    def fit(self, group: Group) -> Group:
        """Cuts completions at their end. A prompt is never cut, so a group's members keep the same one."""
        if all(len(sequence.ids) <= self.max_length for sequence in group):
            return group
        if self.overlong == "drop":
            raise Unusable(f"a length over max_length={self.max_length}")
        cut = [sequence.cut(self.max_length) for sequence in group]
        if not any(sequence.num_trained for sequence in cut):
            raise Unusable(f"a prompt that fills max_length={self.max_length}")
        return [sequence for sequence in cut if sequence.num_trained]


def prompt_tokens_as_text(sequence: TokenSequence) -> list[str]:
    """Stands for the user's text in a row that has only token ids."""
    start = int(np.argmax(sequence.trained))
    return [(sequence.ids[:start] if start > 1 else sequence.ids).tobytes().hex()]


def text_hash(texts: Sequence[str]) -> int:
    """Below 2**56, and the same whatever the spacing."""
    words = "\0".join(map(squeezed, texts))
    return int.from_bytes(hashlib.sha256(words.encode(errors="surrogatepass")).digest()[:7])
