"""The `number` rule against GSM8K: `number_rule.py model_solutions.jsonl [train.jsonl test.jsonl]`."""

import json
import sys
import time
from pathlib import Path

from burnish.rewards.base import Completion
from burnish.rewards.rules import NumberRule


def read(path: str) -> list[dict]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def compare_labels(rows: list[dict]) -> None:
    cases = [(row, solution) for row in rows for solution in row.values() if isinstance(solution, dict)]
    answers = [
        Completion(row["question"], case["solution"], [], {"answer": row["ground_truth"]}) for row, case in cases
    ]
    for marker in (None, "A:"):
        start = time.process_time()
        verdicts = NumberRule(marker).score(answers)
        each = (time.process_time() - start) / len(cases)
        agreed = sum(own.value == case["is_correct"] for own, (_, case) in zip(verdicts, cases, strict=True))
        print(f"marker {marker}: {agreed} of {len(cases)} agree, {each * 1e6:.0f} µs each")


def read_gold_answers(rows: list[dict]) -> None:
    rule, start = NumberRule(None), time.process_time()
    readable = sum(rule.unreadable_gold(row) is None for row in rows)
    each = (time.process_time() - start) / len(rows)
    print(f"{readable} of {len(rows)} gold answers are read, {each * 1e6:.0f} µs each")
    # The expected value comes from int(), not from the rule's reader.
    values = [int(row["answer"].rpartition("####")[2].replace(",", "")) for row in rows]
    answers = [Completion("", row["answer"], [], {"answer": value}) for row, value in zip(rows, values, strict=True)]
    answers += [Completion("", str(value), [], row) for row, value in zip(rows, values, strict=True)]
    print(f"{sum(own.value == 1 for own in rule.score(answers))} of {len(answers)} match, as completion and as gold")


if __name__ == "__main__":
    compare_labels(read(sys.argv[1]))
    if sys.argv[2:]:
        read_gold_answers([row for path in sys.argv[2:] for row in read(path)])
