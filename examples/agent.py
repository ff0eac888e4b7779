"""Teaches a small model to multiply with a tool: `python examples/agent.py [SEED] [MODEL]`.

A short SFT shows what a call looks like, on numbers too small to need one. RL then finds out when a call pays.
"""

import random
import sys
import time

from transformers.utils import get_json_schema

import burnish

QUESTIONS = [
    "What is {} times {}?",
    "Multiply {} by {}.",
    "A crate holds {} apples. How many apples are in {} crates?",
    "A ticket costs {} coins. What do {} tickets cost?",
]


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def demonstration(draws, *, calls):
    a, b = draws.randint(2, 12), draws.randint(2, 9)
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    used = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}]
    question = {"role": "user", "content": draws.choice(QUESTIONS).format(a, b)}
    answer = {"role": "assistant", "content": f"The answer is {a * b}."}
    return {"messages": [question, *(used if calls else []), answer], "tools": [get_json_schema(multiply)]}


def problems(draws, count):
    """No two have the same numbers."""
    pairs = draws.sample([(a, b) for a in range(112, 990) for b in range(13, 98) if a % 10 and b % 10], count)
    return [{"question": draws.choice(QUESTIONS).format(a, b), "answer": a * b} for a, b in pairs]


def main(seed=0, model="HuggingFaceTB/SmolLM2-135M-Instruct", sft_steps=16, rl_steps=10, held_out=64):
    draws, start = random.Random(seed), time.monotonic()
    chats = [demonstration(draws, calls=index % 4 == 0) for index in range(8 * sft_steps)]
    rows = problems(draws, held_out + 4 * rl_steps)
    warm = burnish.train(
        method="sft", model=model, data=chats, shuffle=False, optim={"lr": 1e-4}, output=f"runs/agent-{seed}/sft"
    )
    task = {"reward": "number", "rollout": {"max_new_tokens": 48}, "max_length": 1024, "seed": seed}
    agent = burnish.train(
        task,
        model=warm.model,
        tools=[multiply],
        rollout={"max_turns": 2},
        data=rows[held_out:],
        eval_data=rows[:held_out],
        batch_size=4,
        optim={"lr": 1e-5},
        output=f"runs/agent-{seed}/rl",
    )
    alone = burnish.evaluate(task, model=agent.model, data=rows[:held_out], tools=[], rollout={"max_turns": None})
    before, after = agent.evaluations[0]["reward"], agent.evaluations[-1]["reward"]
    print(f"Held-out success: {before:.2f} after SFT, {after:.2f} after RL, {alone['reward']:.2f} without the tool.")
    print(f"It took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *sys.argv[2:3])
