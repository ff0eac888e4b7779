"""Pretraining text, tokenised once into a memory-mapped cache, so that it may exceed RAM."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.config.text import cache_home, read_lines
from burnish.data import layouts
from burnish.data.cache import fill_once
from burnish.data.dataset import Part, convert_rows, report_drops
from burnish.data.dialogues import labelled_ids
from burnish.data.errors import RowError, Unusable
from burnish.data.groups import Group, TokenSequence
from burnish.data.readers import Row, is_text
from burnish.data.sources import local_files, read_source, source_name
from burnish.data.template import Template
from burnish.errors import BurnishError, InputError
from burnish.observe.logs import to_json
from burnish.observe.terminal import note

_VERSION = 2
_BLOCK = 2**18  # characters of a text file that are tokenised at once


class Corpus(Sequence[Group]):
    """Each document in pieces of `max_length`. Neighbours share a token, so that every token is a target once."""

    def __init__(self, folder: Path, max_length: int) -> None:
        # An untrained token is stored as ~id, which is negative.
        self._tokens = np.memmap(folder / "tokens", np.int32, "r")
        self._bounds = np.memmap(folder / "bounds", np.int64, "r")
        self._stride, lengths = max_length - 1, np.diff(self._bounds)
        self._first_pieces = np.concatenate([[0], np.cumsum(-(-(lengths - 1) // self._stride))])
        self.longest = min(max_length, int(lengths.max()))

    def __len__(self) -> int:
        return int(self._first_pieces[-1])

    def __getitem__(self, index: Any) -> Any:
        if index >= len(self):
            raise IndexError(index)
        document = int(np.searchsorted(self._first_pieces, index, "right")) - 1
        start = self._bounds[document] + (index - self._first_pieces[document]) * self._stride
        stored = np.array(self._tokens[start : min(start + self._stride + 1, self._bounds[document + 1])])
        return [TokenSequence(np.where(stored < 0, ~stored, stored), (stored >= 0) & (np.arange(len(stored)) > 0))]


def load_corpus(
    source: DataSource, config: Config, template: Template, split: str, max_length: int, vocabulary: int
) -> Part[Group]:
    home = cache_home() / "corpus"
    folder = home / _cache_key(source, config, template, split, vocabulary)

    def write(draft: Path) -> None:
        note(f"Tokenising {source_name(source)} into {folder}.")
        _write(draft, source, config, template, split, vocabulary)

    try:
        fill_once(folder, write, _is_whole)
    except OSError as error:
        raise BurnishError(f"Cannot write the cache in {home}: {error}. Set XDG_CACHE_HOME elsewhere.") from error
    facts = json.loads((folder / "facts.json").read_text())
    dropped = Counter[str](facts["dropped"])
    report_drops(source, facts["documents"], dropped, facts["first"])
    return Part(source, Corpus(folder, max_length), facts["fingerprint"], dropped, facts["documents"])


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "facts.json").read_text())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError):
        return False


def _cache_key(source: DataSource, config: Config, template: Template, split: str, vocabulary: int) -> str:
    tokenizer = template.tokenizer
    core = getattr(tokenizer, "backend_tokenizer", None)
    digest = hashlib.sha256((core.to_str() if core else to_json(sorted(tokenizer.get_vocab().items()))).encode())
    columns = {**config.columns, **source.columns}
    digest.update(to_json([_VERSION, template.bos, tokenizer.eos_token_id, vocabulary, columns]).encode())
    if not source.layout and (files := local_files(source, split, text=True)):
        stats = [(str(file.resolve()), file.stat()) for file in files]
        digest.update(to_json([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]).encode())
    else:
        for row in _rows(source, config, split):
            digest.update(to_json(row.fields).encode())
    return digest.hexdigest()[:32]


def _write(folder: Path, source: DataSource, config: Config, template: Template, split: str, vocabulary: int) -> None:
    dropped, digest, documents, size = Counter[str](), hashlib.sha256(), 0, 0
    first: dict[str, str] = {}

    def encode(row: Row) -> tuple[np.ndarray, bool]:
        """Tokens, and whether they end their document."""
        if isinstance(row, _Block):
            eos = template.eos if row.fields["last"] else []
            ids = [template.bos if row.fields["first"] else [], template.encode(row.fields["text"]), eos]
            return np.concatenate([np.asarray(part, np.int32) for part in ids]), row.fields["last"]
        sequence = _document(row.fields, template, vocabulary)
        return np.where(sequence.trained, sequence.ids, ~sequence.ids), True

    with (folder / "tokens").open("wb") as tokens, (folder / "bounds").open("wb") as bounds:
        bounds.write(np.int64(0).tobytes())
        for stored, ends in convert_rows(_rows(source, config, split), encode, dropped, first):
            tokens.write(stored.tobytes())
            digest.update(stored.tobytes())
            size += len(stored)
            if ends:
                bounds.write(np.int64(size).tobytes())
                digest.update(np.int64(size).tobytes())
                documents += 1
    sizes = {name: (folder / name).stat().st_size for name in ("tokens", "bounds")}
    facts = {"documents": documents, "dropped": dropped, "first": first, "fingerprint": digest.hexdigest()}
    (folder / "facts.json").write_text(json.dumps({**facts, "sizes": sizes}))


def _document(fields: Mapping[str, Any], template: Template, vocabulary: int) -> TokenSequence:
    if layouts.is_filled(fields, "input_ids") and not layouts.is_named(fields, "text"):
        sequence = labelled_ids(fields, vocabulary)
    elif (column := layouts.first_column(fields, ("text", "content"))) is None:
        raise RowError(f"no text among the columns {layouts.listed(fields)}. Call it text, or set columns.text=NAME")
    elif fields[column] is None or not (text := layouts.text_of(fields[column])).strip():
        raise Unusable("an empty text")
    else:
        sequence = template.raw_sequence(text)
    if not sequence.num_trained:
        raise Unusable("no token to predict")
    return sequence


class _Block(Row):
    """Part of a text file, which is one document however large."""


def _rows(source: DataSource, config: Config, split: str) -> Iterator[Row]:
    files = local_files(source, split, text=True)
    if files is None:
        yield from read_source(source, config.columns, split)
    for file in files or ():
        if is_text(file) and source.layout:
            raise InputError(f"data.layout reshapes rows, and {file} is plain text. Make it a source of its own.")
        if is_text(file):
            yield from _blocks(file)
        else:
            yield from read_source(
                DataSource(path=file, columns=source.columns, layout=source.layout), config.columns, split
            )


def _blocks(file: Path) -> Iterator[Row]:
    lines, size, first = list[str](), 0, True
    for line in read_lines(file):
        if size > _BLOCK and not line[0].isspace():  # no token spans this point
            yield _Block(str(file), {"text": "".join(lines), "first": first, "last": False})
            lines, size, first = [], 0, False
        lines.append(line)
        size += len(line)
    text = "".join(lines)
    yield (
        _Block(str(file), {"text": text, "first": first, "last": True})
        if text.strip()
        else Row(str(file), {"text": ""})
    )
