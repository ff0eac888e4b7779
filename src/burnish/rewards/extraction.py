"""Finding the final answer in a completion."""

import re

from burnish.rewards.notation import plain_characters
from burnish.rewards.numbers import Number, first_number, last_number, starts_with_number

BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_NUMBERED_HEADING = re.compile(r" \d\d?[.)] +\S.*\n\s*\S")


def after_reasoning(text: str) -> str:
    """What follows the last </think>. Reasoning that never ends has no answer."""
    reply = text.rpartition("</think>")[2]
    return "" if "<think>" in reply else reply


def final_number(text: str, marker: str | None = None) -> Number | None:
    """The first number after the last `marker`. With no marker: after the last ####, or else the last number."""
    text = plain_characters(after_reasoning(text))
    _, found, after = text.rpartition(plain_characters(marker or "####"))
    if marker:
        return first_number(after) if found else None
    # "#### Step 2" and "#### 2. Add them" are Markdown headings, not GSM8K's marker.
    is_marked = found and starts_with_number(after) and not _NUMBERED_HEADING.match(after)
    return first_number(after) if is_marked else last_number(text)


def last_box(text: str) -> str | None:
    """An unclosed last box does not fall back to an earlier one."""
    *before, rest = BOX.split(after_reasoning(text))
    return box_content(rest) if before else None


def box_content(rest: str) -> str | None:
    """Takes the text after the command. Without braces, the box holds the rest of its formula or sentence."""
    if not rest.startswith("{"):
        return re.split(r"(?<!\\)\$|\\[)\]]|[\n。]|\.(?!\d)", rest, maxsplit=1)[0].strip() or None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip() or None
    return None


def tagged_answer(text: str) -> str | None:
    """The answer, if each tag occurs once, in order, and only white space follows."""
    places = [text.find(tag) for tag in _TAGS]
    if any(text.count(tag) != 1 for tag in _TAGS) or places != sorted(places) or not text.rstrip().endswith(_TAGS[3]):
        return None
    answer = text[places[2] + len(_TAGS[2]) : places[3]].strip()
    return last_box(answer) or answer or None
