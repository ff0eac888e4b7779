"""Rows that are already tokenised, with their labels and masks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from burnish.data.cells import parse_cell
from burnish.data.errors import RowError
from burnish.data.fields import MASK_COLUMNS, TEXT_COLUMNS, Fields, how_to_ignore
from burnish.data.groups import Ids, TokenSequence

_NO_LABEL = -100


def _token_ids(fields: Fields, column: str, vocabulary: int, fate: str = "holds the tokens") -> Ids:
    values = parse_cell(fields.take(column, fate))
    skip = _NO_LABEL if column.endswith("labels") else 0
    if not isinstance(values, list) or not all(type(x) is int and (0 <= x < vocabulary or x == skip) for x in values):
        raise RowError(f"'{column}' should be a list of token ids from 0 to {vocabulary - 1}")
    return np.array(values, np.int32)


def labelled_ids(
    fields: Fields, vocabulary: int, column: str = "input_ids", prompt: Sequence[int] = ()
) -> tuple[TokenSequence, bool]:
    """The tokens without padding, after any `prompt`, and whether the row says which of them are trained.
    A pair's `chosen_input_ids` has its masks in `chosen_loss_mask` and the like."""
    side = column.removesuffix("ids").removesuffix("input_")
    ids = _token_ids(fields, column, vocabulary)
    masks = [_mask(fields, name, len(ids)) for name in fields.remaining(side + name for name in MASK_COLUMNS)]
    if fields.is_filled(f"{side}labels"):
        labels = _token_ids(fields, f"{side}labels", vocabulary, "says which tokens are trained")
        if len(labels) != len(ids) or ((labels != _NO_LABEL) & (labels != ids)).any():
            raise RowError("each of the labels must be its own input id or -100. Do not shift them")
        masks.append(labels != _NO_LABEL)
    is_real = np.ones(len(ids), bool)
    for name in fields.remaining([f"{side}attention_mask"]):
        is_real = _mask(fields, name, len(ids), "says which tokens are padding")
    _refuse_packing(fields, is_real)
    for name in fields.remaining(TEXT_COLUMNS):  # token ids stand for the texts that they were made from
        fields.take(name, "gives way to the token ids")
    sequence = TokenSequence.from_parts(prompt, ids[is_real])
    for mask in masks:
        sequence.trained[len(prompt) :] &= mask[is_real]
    return sequence, bool(masks)


def _mask(fields: Fields, name: str, length: int, fate: str = "says which tokens are trained") -> NDArray[np.bool_]:
    values = parse_cell(fields.take(name, fate))
    if not isinstance(values, list) or len(values) != length or not all(value in (0, 1) for value in values):
        raise RowError(f"'{name}' should have a 0 or a 1 for each of the {length} tokens. {how_to_ignore(name)}")
    return np.array(values, bool)


def _refuse_packing(fields: Fields, is_real: NDArray[np.bool_]) -> None:
    for name in fields.remaining(("seq_lengths", "position_ids")):
        values = parse_cell(fields.take(name, "describes one sequence"))
        if not isinstance(values, list):
            continue
        positions = [value for value, real in zip(values, is_real, strict=False) if real]
        if len(values) > 1 if name == "seq_lengths" else positions != list(range(len(positions))):
            raise RowError(f"'{name}' packs several sequences into the row. Give each a row. {how_to_ignore(name)}")
