"""How often the `number` rule agrees with GSM8K's own verdicts: `number_rule.py model_solutions.jsonl`."""

import json
import sys
from pathlib import Path

from burnish.config.rewards import RewardPart
from burnish.rewards.base import Answer
from burnish.rewards.mixture import Reward


def main(path: Path) -> None:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    cases = [(row, solution) for row in rows for solution in row.values() if isinstance(solution, dict)]
    answers = [Answer(row["question"], case["solution"], [], {"answer": row["ground_truth"]}) for row, case in cases]
    for marker in (None, "A:"):
        scores = Reward([RewardPart(source="number", marker=marker)]).score(answers)
        agreed = sum(score.total == case["is_correct"] for score, (_, case) in zip(scores, cases, strict=True))
        print(f"marker {marker}: {agreed} of {len(cases)} agree ({agreed / len(cases):.2%})")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
