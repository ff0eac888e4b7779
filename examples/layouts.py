"""Layout functions for three public datasets whose rows Burnish does not know. For example:

burnish check model=MODEL method=dpo data.path=trees.jsonl data.layout=examples/layouts.py:ranked_replies
"""

from itertools import combinations


def ranked_replies(row):
    """OpenAssistant's message trees: a ranking for each message whose replies were ranked."""

    def walk(message, before):
        chat = [*before, {"role": message["role"], "content": message["text"]}]
        ranked = [reply for reply in message["replies"] if reply["role"] == "assistant" and "rank" in reply]
        if len(ranked) > 1:
            yield {"prompt": chat, "responses": [r["text"] for r in ranked], "ranks": [r["rank"] for r in ranked]}
        for reply in message["replies"]:
            yield from walk(reply, chat)

    return list(walk(row["prompt"], []))


def majority_vote(row):
    """PandaLM's pairs. Each of three annotators gives 1 or 2 for the better response, or 0 for a tie."""
    votes = [row[f"annotator{number}"] for number in (1, 2, 3)]
    return {
        "instruction": row["instruction"],
        "input": row["input"],
        "responses": [str(row["response1"]), str(row["response2"])],
        "scores": [int(votes.count(side) >= 2) for side in (1, 2)],
    }


def most_wins(row):
    """Fine-Grained RLHF's four predictions, ranked by their wins in the six comparisons."""
    wins = [0] * 4
    for pair, verdict in zip(combinations(range(4), 2), row["preference"], strict=True):
        if verdict:
            wins[pair[verdict - 1]] += 1
    return {
        "question": row["question"],
        "context": "\n\n".join(" ".join(passage) for passage in row["passages"]),
        "responses": [row[f"prediction {number}"] for number in (1, 2, 3, 4)],
        "scores": wins,
    }
