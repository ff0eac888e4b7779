"""The data of a run in format 1, which chose its held-out rows by their rendered prompts and read fewer columns.

Such a run is given the same held-out rows again, and its data is recognised by the fingerprint that it stored."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from burnish.config.sources import DataSource
from burnish.data.corpus import Corpus
from burnish.data.dataset import Dataset, Part, column_settings, read_rows
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import CONTEXT_COLUMNS, MASK_COLUMNS, SYSTEM_COLUMNS, ColumnSettings, Fields
from burnish.data.groups import Group, prompt_key, tokens_of
from burnish.data.held_out import hold_out
from burnish.data.layouts import KNOWN_COLUMNS, PROMPT_COLUMNS
from burnish.data.prompts import sequences_of
from burnish.data.readers import column_key
from burnish.data.records import Reader
from burnish.data.store import INDEX
from burnish.observe.logs import to_json
from burnish.observe.terminal import muted

_KNOWN = KNOWN_COLUMNS - {"context", "conversation"}
_NOT_READ = (
    *(*CONTEXT_COLUMNS, *SYSTEM_COLUMNS[1:], *MASK_COLUMNS, "attention_mask", "functions", "kto_tag"),
    *("weight", "loss", "train", "function_call", "chosen_loss_mask", "rejected_loss_mask"),
)


@dataclass(frozen=True)
class Reading:
    fingerprint: str  # of the training rows
    held_out: list[list[int]]  # row numbers, for each source
    changed_rows: int  # that now give other tokens, as far as their columns tell


def read_as_format1(
    parts: list[Part[Any]], columns: Mapping[Any, Any], reader: Reader | None, split: float | None, seed: int
) -> Reading:
    """`parts` are the sources as they read today, whole. `reader` is None for a corpus."""
    with muted():
        then = [_as_read_then(part, column_settings(part.source, columns), reader) for part in parts]
        changed = sum(count for _, count in then)
        old = [part.without_repeats(bytes) if part.source.unique else part for part, _ in then]
    held_out: list[Part[bytes]] = []
    if split:
        old, held_out = hold_out(old, _lowest_hashes(old, split))
    fingerprint = Dataset([part.in_proportion(seed) for part in old]).fingerprint
    return Reading(fingerprint, [part.index["row"].tolist() for part in held_out], changed)


def _as_read_then(part: Part[Any], columns: ColumnSettings, reader: Reader | None) -> tuple[Part[bytes], int]:
    """A part whose records are their prompts' keys, and how many rows now read differently."""
    digest = hashlib.sha256()
    if isinstance(corpus := part.records, Corpus):
        for start, end in zip([0, *corpus.document_ends], corpus.document_ends, strict=False):
            digest.update(corpus.tokens[start:end].tobytes() + np.int64(end).tobytes())
        return replace(part, records=[prompt_key(group) for group in corpus], fingerprint=digest.hexdigest()), 0
    assert reader
    places = {row: n for n, row in enumerate(part.index["row"])}
    keys, changed = {}, 0
    for number, row in enumerate(read_rows(part.source, columns, "train")):
        digest.update(to_json(_standardised(row.fields, columns, part.source)).encode())
        group = _group(reader, row.fields, columns)
        changed += tokens_of(group) != tokens_of(sequences_of(part.records[places[number]]) if number in places else [])
        if group:
            keys[number] = prompt_key(group)
    index = np.zeros(len(keys), INDEX)
    index["row"] = list(keys)
    return Part(part.source, list(keys.values()), index, digest.hexdigest(), Counter(), {}, len(keys)), changed


def _standardised(row: dict[str, Any], columns: ColumnSettings, source: DataSource) -> dict[str, Any]:
    """What was hashed of a row."""
    by_key = {column_key(name): value for name, value in row.items()}
    values = {key: value for key, value in by_key.items() if key in _KNOWN} | row
    named = {key: name for key, name in columns.named.items() if key not in ("context", "reasoning", "label")}
    values |= {standard: row.get(name, by_key.get(column_key(name))) for standard, name in named.items()}
    if "answer" in columns.named:
        values["columns.answer"] = values["answer"]
    if source.separator is not None and "instruction" in values and "prompt" not in columns.named:
        values["prompt"] = source.separator.join(str(values[n]) for n in ("instruction", "input") if values.get(n))
    return values


def _group(reader: Reader, row: dict[str, Any], columns: ColumnSettings) -> Group:
    """The row without the columns that were passed over. Of several prompts, only the first was read."""
    fields = Fields(row, columns)
    prompt = fields.first(name for name in PROMPT_COLUMNS if name != "context")
    read = (prompt, "input" if prompt == "instruction" else None)
    others = [name for name in ("instruction", "prompt", "question", "problem", "query", "input") if name not in read]
    ignored = (*(name for name in columns.ignored if name != "label"), *_NOT_READ, *others)
    if "label" in fields and str(fields.get("label")).strip() == "0":  # which was taken for false
        row = row | {fields.names["label"]: False}
    try:
        return sequences_of(reader(Fields(row, replace(columns, ignored=ignored))).value)
    except (RowError, Unusable):
        return []


def _lowest_hashes(parts: list[Part[bytes]], share: float) -> list[np.ndarray]:
    """A key stood with any other that it starts with, and the cut fell where it came nearest to the share."""
    digests, root = {}, None
    for key in sorted({key for part in parts for key in part.records}):
        root = root if root and key.startswith(root) else key
        digests[key] = int.from_bytes(hashlib.sha256(root).digest()[:7])
    hashes = [np.array([digests[key] for key in part.records], np.int64) for part in parts]
    distinct, counts = np.unique(np.concatenate(hashes), return_counts=True)
    last = distinct[np.abs(counts.cumsum()[:-1] - share * counts.sum()).argmin()] if len(distinct) > 1 else -1
    return [values <= last for values in hashes]
