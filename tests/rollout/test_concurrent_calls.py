"""The order of an agent's calls, whichever of them finishes first."""

import asyncio

import pytest

from burnish.rollout.turns import Turns
from burnish.sampling.sampler import Sampler

openai = pytest.importorskip("openai")


def test_concurrent_conversations_have_one_order_between_the_calls_around_them(play, monkeypatch):
    take, generate, events = Turns.take, Sampler.generate, {}

    async def announced(turns, messages, *rest):
        asyncio.current_task().set_name(messages[-1]["content"])
        return await take(turns, messages, *rest)

    async def held_back(sampler, ids, params, seed):
        """The slow conversation's first call ends only after all of the other's."""
        name, episode = asyncio.current_task().get_name(), seed[:-2]
        began, done = events.setdefault((slow, episode), (asyncio.Event(), asyncio.Event()))
        if name == slow:
            began.set()
            await done.wait()
        elif name == fast:
            await began.wait()
        sample = await generate(sampler, ids, params, seed)
        if name == f"{fast}?":
            done.set()
        return sample

    async def agent(row, base_url, api_key):
        async def converse(*texts):
            messages = []
            for text in texts:
                messages.append({"role": "user", "content": text})
                reply = await client.chat.completions.create(model="policy", messages=messages, max_tokens=3)
                messages.append({"role": "assistant", "content": reply.choices[0].message.content})

        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            await converse("A long plan")
            await asyncio.gather(converse("x", "x?"), converse("y", "y?"))
            await converse("So")
        return 1.0

    monkeypatch.setattr(Turns, "take", announced)
    monkeypatch.setattr(Sampler, "generate", held_back)
    seen = []
    for slow, fast in ("xy", "yx"):  # noqa: B007
        episode, _ = play(agent=agent)
        seen.append((episode.dialogue.messages, episode.text, episode.sequence.ids.tolist()))
    assert seen[0] == seen[1] and len(episode.samples) == 6
    asked = [message["content"] for message in episode.dialogue.messages if message["role"] == "user"]
    assert (asked[0], asked[-1]) == ("A long plan", "So")
