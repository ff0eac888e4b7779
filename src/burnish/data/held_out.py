"""Which rows are held out. The user's own text decides, so every stage and every file holds out the same ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.data.dataset import Dataset, Part
from burnish.data.sources import source_name
from burnish.errors import InputError
from burnish.observe.terminal import logger

Masks = list[NDArray[np.bool_]]  # for each part, whether each record is held out

_HASHES = 2**56
_MOST_CONTINUATIONS = 20


def choose_held_out(parts: list[Part[Any]], share: float) -> Masks:
    """A row is held out if its hash is in the lowest `share` of all hashes, whatever the other rows are."""
    keys = _keys(Dataset(parts))
    is_held = keys < share * _HASHES
    if keys.min() == keys.max():
        raise InputError("eval.split: all records have the same prompt, so none can be held out. Give eval_data.")
    if is_held.all() or not is_held.any():
        logger.info("The data is so small that eval.split leaves one side empty, so one prompt moves there.")
        is_held = keys < keys.max() if is_held.all() else keys == keys.min()
    return np.split(is_held, np.cumsum([len(part.records) for part in parts])[:-1])


def hold_out(parts: list[Part[Any]], masks: Masks) -> tuple[list[Part[Any]], list[Part[Any]]]:
    """Training and evaluation parts."""
    training = [part.select(np.flatnonzero(~mask)) for part, mask in zip(parts, masks, strict=True)]
    held_out = [part.select(np.flatnonzero(mask)) for part, mask in zip(parts, masks, strict=True)]
    if emptied := [source_name(part.source) for part in training if not part.records]:
        raise InputError(f"eval.split holds out all of {emptied[0]}. Lower it, or give eval_data.")
    return training, held_out


def _keys(data: Dataset[Any]) -> NDArray[np.int64]:
    """The user's first turn, so that the branches of a conversation stay together. Where that turn is a greeting or a
    worked example, which many different conversations start with, all of the user's turns."""
    first, whole = data.column("first_turn"), data.column("all_turns")
    distinct, places = np.unique(whole, return_index=True)
    starts, counts = np.unique(first[places], return_counts=True)
    is_common = (counts > _MOST_CONTINUATIONS) | (2 * counts > len(distinct))
    return np.where(np.isin(first, starts[is_common]), whole, first)


def report_overlap(data: Dataset[Any], eval_data: Dataset[Any]) -> None:
    """A question that is a whole row on one side may open a longer chat on the other."""
    first, whole = data.column("first_turn"), data.column("all_turns")
    is_asked = np.isin(eval_data.column("all_turns"), [first, whole]) | np.isin(eval_data.column("first_turn"), whole)
    if shared := int(is_asked.sum()):
        logger.warning(
            f"{shared} of the {len(eval_data)} rows of eval_data have a prompt that is also in data, "
            "so they are trained on."
        )
