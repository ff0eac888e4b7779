"""Pretraining text, in pieces that are read from the memory-mapped cache, so that it may exceed RAM."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from burnish.config.sources import DataSource
from burnish.config.text import PIECE_CHARACTERS, read_pieces
from burnish.data.cells import parse_cell
from burnish.data.dataset import Part, known_columns, part_of, read_rows
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import ColumnSettings, Fields
from burnish.data.groups import Group, TokenSequence
from burnish.data.layouts import check_weight
from burnish.data.messages import are_messages, text_of, to_messages
from burnish.data.readers import Row, is_text
from burnish.data.records import Record, prompt_tokens_as_text
from burnish.data.sources import file_rows, local_files, source_name, source_signature
from burnish.data.store import Preparation, Store
from burnish.data.template import Template
from burnish.data.token_ids import labelled_ids
from burnish.errors import InputError

_BLOCK = 2**18  # characters of a text file that are tokenised at once
_LONG = 1_000_000  # characters of a row's text, past which it too is tokenised in blocks
_GOLDEN = np.uint64(0x9E3779B97F4A7D)  # steps of this size spread evenly over the hashes


class Corpus(Sequence[Group]):
    """Each document in pieces of `max_length`. Neighbours share a token, so that every token is a target once."""

    def __init__(self, store: Store, max_length: int) -> None:
        self.tokens = store.data.view(np.int32)  # an untrained token is stored as ~id, which is negative
        last_blocks = np.flatnonzero(store.entries["continues"] == 0)
        documents = store.entries[np.concatenate([[0], last_blocks[:-1] + 1])]
        self.document_ends = store.entries["stop"][last_blocks] // 4
        starts, stride = documents["start"] // 4, max_length - 1
        counts = -(-(self.document_ends - starts - 1) // stride)
        self.entries = pieces = np.repeat(documents, counts)
        places = np.arange(len(pieces)) - np.repeat(np.cumsum(counts) - counts, counts)  # within the document
        pieces["start"] = np.repeat(starts, counts) + places * stride
        pieces["stop"] = np.minimum(pieces["start"] + max_length, np.repeat(self.document_ends, counts))
        pieces["longest"] = pieces["tokens"] = pieces["stop"] - pieces["start"]
        pieces["trained"] = pieces["tokens"] - 1
        if (documents["trained"] + 1 < documents["tokens"]).any():  # some tokens have no label
            pieces["trained"] = [group[0].num_trained for group in self]
        pieces["row"] = np.arange(len(pieces))
        hashes = pieces["all_turns"].astype(np.uint64) + places.astype(np.uint64) * _GOLDEN
        pieces["first_turn"] = pieces["all_turns"] = hashes % np.uint64(2**56)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        stored = self.tokens[self.entries[index]["start"] : self.entries[index]["stop"]]
        return [TokenSequence(np.where(stored < 0, ~stored, stored), (stored >= 0) & (np.arange(len(stored)) > 0))]


@dataclass(frozen=True)
class Block:
    """Part of a text file, which is one document however large."""

    text: str
    is_first: bool
    is_last: bool


@dataclass(frozen=True)
class DocumentReader:
    template: Template = field(repr=False)
    vocabulary: int

    def __call__(self, fields: Fields) -> Record:
        if isinstance(block := fields.row.get("text"), Block):
            ids = self._ids(block)
            return Record(ids.tobytes(), [block.text], len(ids), len(ids), len(ids), continues=not block.is_last)
        check_weight(fields)
        if fields.is_filled("input_ids") and not fields.is_named("text"):
            sequence, _ = labelled_ids(fields, self.vocabulary)
            texts = prompt_tokens_as_text(sequence)
        else:
            texts = [_text(fields)]
            fields.find_repeats(texts[0])
            sequence = self._in_blocks(texts[0]) if len(texts[0]) > _LONG else self.template.raw_sequence(texts[0])
        fields.close(trains_replies=True)
        if not sequence.num_trained:
            raise Unusable("no token to predict")
        stored = np.where(sequence.trained, sequence.ids, ~sequence.ids)
        return Record(stored.tobytes(), texts, len(stored), len(stored), sequence.num_trained)

    def _ids(self, block: Block) -> np.ndarray:
        start, end = self.template.bos * block.is_first, self.template.eos * block.is_last
        return np.concatenate([start, self.template.encode(block.text), end]).astype(np.int32)

    def _in_blocks(self, text: str) -> TokenSequence:
        pieces = iter(partial(io.StringIO(text).readline, PIECE_CHARACTERS), "")
        ids = np.concatenate([self._ids(block) for block in _blocks(pieces) if isinstance(block, Block)])
        return TokenSequence.from_parts([], ids)


def _text(fields: Fields) -> str:
    if column := fields.first(("text", "content")):
        text = fields.take(column, "is trained whole")
    elif are_messages(chat := parse_cell(fields.get("messages"))) and len(turns := to_messages(chat, fields)) == 1:
        fields.take("messages", "is trained whole")  # as ms-swift has a document
        text = turns[0]["content"]
    else:
        raise RowError(f"no text among the columns {fields}. Call it text, or set columns.text=NAME")
    if text is None or not text_of(text).strip():
        raise Unusable("an empty text")
    return text_of(text)


def load_corpus(
    source: DataSource, columns: ColumnSettings, template: Template, split: str, max_length: int, vocabulary: int
) -> Part[Group]:
    signature = None if source.layout else source_signature(source, split, text=True)
    preparation = Preparation(source_name(source), DocumentReader(template, vocabulary), columns, template)
    store = preparation.store(lambda: _rows(source, columns, split), signature)
    part = part_of(source, store, columns)
    corpus = Corpus(store, max_length)
    return replace(part, records=corpus, index=corpus.entries)


def _rows(source: DataSource, columns: ColumnSettings, split: str) -> Iterator[Row]:
    files = local_files(source, split, text=True, say=True)
    if files is None:
        yield from read_rows(source, columns, split)
    for file in files or ():
        if is_text(file) and source.layout:
            raise InputError(f"data.layout reshapes rows, and {file} is plain text. Make it a source of its own.")
        if is_text(file):
            # A block stands in for whichever columns are named, since a folder may mix text files and tables.
            names = ("text", *columns.named.values())
            blocks = _blocks(read_pieces(file, source.encoding))
            yield from (Row(str(file), dict.fromkeys(names, block)) for block in blocks)
        else:
            yield from file_rows(file, source, known_columns(columns))


def _blocks(lines: Iterable[str]) -> Iterator[Block | str]:
    """Cut where no token spans: before a line, or in an endless line before a space."""
    pieces, size, is_first = list[str](), 0, True
    for piece in lines:
        starts_line = not pieces or pieces[-1].endswith("\n")
        if (size > _BLOCK and starts_line and not piece[0].isspace()) or size > 2 * _BLOCK:
            text = "".join(pieces)
            cut = len(text) if starts_line or " " not in text[1:] else len(text[: text.rindex(" ")].rstrip(" ") or text)
            yield Block(text[:cut], is_first, is_last=False)
            pieces, size, is_first = [text[cut:]], len(text) - cut, False
        pieces.append(piece)
        size += len(piece)
    text = "".join(pieces)
    yield Block(text, is_first, is_last=True) if text.strip() or not is_first else ""
