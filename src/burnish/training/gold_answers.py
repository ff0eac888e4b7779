"""Rows whose gold answer the reward cannot read whole."""

from collections import Counter

from burnish.data.dataset import Part, report_drops
from burnish.data.prompts import Prompt
from burnish.data.sources import source_name
from burnish.errors import InputError
from burnish.rewards.mixture import Reward

_MOST_DROPPED = 0.2  # of a source. More means that the rule or the column is the wrong one


def with_readable_gold(part: Part[Prompt], reward: Reward) -> Part[Prompt]:
    dropped, reasons, first = [], Counter[str](), dict[str, str]()
    for index, prompt in enumerate(part.records):
        if reason := reward.unreadable_gold(prompt.columns):
            dropped.append(index)
            reasons[reason] += 1
            first.setdefault(reason, f"{prompt.where}: {prompt.columns.get('answer')!r:.40}")
    if not dropped:
        return part
    if len(dropped) > max(1, _MOST_DROPPED * len(part.records)) or len(dropped) == len(part.records):
        listed = "; ".join(f"{count} have {reason} (first at {first[reason]})" for reason, count in reasons.items())
        raise InputError(
            f"Of the {len(part.records)} rows of {source_name(part.source)}, {listed}. "
            "Correct them, choose another reward, or name the gold answers' column with columns.answer."
        )
    report_drops(source_name(part.source), len(part.records) - len(dropped), reasons, first)
    return part.without(dropped, reasons)
