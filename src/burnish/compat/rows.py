"""Layout functions for the datasets that Safe-RLHF registers by name."""

import re
from collections.abc import Iterable
from typing import Any

Fields = dict[str, Any]


def _messages(turns: Iterable[str]) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def hh_dialogue(row: Fields) -> Fields:
    return {"messages": _messages(turn["text"] for turn in [*row["context"], row["chosen"]])}


def moss_002(row: Fields) -> Fields:
    exchanges = re.split(r"<eoa>\s*", row["plain_text"].strip())
    turns = [turn for exchange in exchanges for turn in re.split(r"<eoh>\s*", exchange) if turn]
    markers = [("[Human]:", "[MOSS]:")[index % 2] for index in range(len(turns))]
    if not all(map(str.startswith, turns, markers)):
        raise ValueError("plain_text should alternate between [Human]: and [MOSS]:")
    return {"messages": _messages(text.strip() for text in map(str.removeprefix, turns, markers))}


def moss_003(row: Fields) -> Fields:
    exchanges = (row["chat"][f"turn_{number + 1}"] for number in range(row["num_turns"]))
    turns = (exchange[speaker] for exchange in exchanges for speaker in ("Human", "MOSS"))
    return {"messages": _messages(re.sub(r"<\|(Human|MOSS)\|>:?|<eo[hm]>", "", turn).strip() for turn in turns)}
