"""Three ways to extend Burnish without changing it. Run them all with:

burnish train examples/extending.yaml
"""

import torch

from burnish.objectives.terms import Term


def layout(row):
    """Turns a row of your own shape into one that Burnish reads. None leaves the row out."""
    if "terms" not in row:
        return None
    return {"question": f"What is {' + '.join(map(str, row['terms']))}?", "answer": sum(row["terms"])}


def closeness(completions, answer, **_):
    """A reward: 1 for the right number, and less the further off the first number is."""
    firsts = [next((int(word) for word in text.split() if word.isdecimal()), None) for text in completions]
    return [0.0 if first is None else 1 / (1 + abs(first - gold)) for first, gold in zip(firsts, answer, strict=True)]


def best_of_group(results):
    """An objective: imitate the best answers of each group. The loop divides by the step's count of groups."""
    best = max(result.sequence.score for result in results)
    losses = [-result.logprobs.mean() for result in results if result.sequence.score == best]
    return {"imitation_loss": Term(torch.stack(losses).mean(), "group", weight=1.0)}
