"""Built-in generated tasks. No sum or difference that is held out is trained on, in any wording or order."""

import random
import zlib
from collections.abc import Callable
from typing import Any

from burnish.errors import InputError, suggest

Fact = tuple[int, str, int]

_SIZES = {"train": 2048, "test": 128}
_NAMES = ("Ava", "Ben", "Cleo", "Dev", "Emma", "Finn", "Gus", "Hana", "Ivan", "Jade", "Kofi", "Lena")
_THINGS = ("apples", "books", "coins", "cookies", "marbles", "pencils", "shells", "stamps", "stickers", "toys")
_EVENTS = {"+": ("buys {} more", "finds {} more", "gets {} more"), "-": ("gives away {}", "loses {}", "sells {}")}


def _word_problem(fact: Fact, rng: random.Random) -> str:
    first, operation, second = fact
    name, things, event = rng.choice(_NAMES), rng.choice(_THINGS), rng.choice(_EVENTS[operation])
    return f"{name} has {first} {things} and {event.format(second)}. How many {things} does {name} have now?"


def _arithmetic(fact: Fact, rng: random.Random) -> str:
    return "What is {} {} {}?".format(*fact)


# name: (the wording, the largest operand)
TASKS: dict[str, tuple[Callable[[Fact, random.Random], str], int]] = {
    "word_problems": (_word_problem, 12),
    "arithmetic": (_arithmetic, 50),
}


def facts(largest: int, split: str) -> list[Fact]:
    numbers = range(2, largest + 1)
    every = [(a, sign, b) for a in numbers for b in numbers for sign in "+-" if sign == "+" or a > b]
    return [fact for fact in every if _held_out(fact) == (split == "test")]


def _held_out(fact: Fact) -> bool:
    first, operation, second = fact
    return zlib.crc32(f"{max(first, second)}{operation}{min(first, second)}".encode()) % 4 == 0


def generate(name: str, split: str) -> list[dict[str, Any]]:
    if name not in TASKS:
        raise InputError(f"There is no built-in task '{name}'. {suggest(name, TASKS)}")
    if split not in _SIZES:
        raise InputError(f"task:{name} has no split '{split}'. {suggest(split, _SIZES)}")
    wording, largest = TASKS[name]
    rng, pool = random.Random(f"{name}/{split}"), facts(largest, split)
    rng.shuffle(pool)
    chosen = [pool[index % len(pool)] for index in range(_SIZES[split])]
    return [
        {"prompt": wording((a, sign, b), rng), "answer": str(a + b if sign == "+" else a - b)} for a, sign, b in chosen
    ]
