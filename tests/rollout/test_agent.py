"""The user's own program, on the real OpenAI client."""

import asyncio
import json
import time

import pytest

import burnish

from support import tiny
from support.agents import call, say

openai = pytest.importorskip("openai")
QUESTION = [{"role": "user", "content": "Sum?"}]


async def solve(row, base_url, api_key):
    """Two drafts at once, and then a conversation that goes on from one of them."""
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        ask, messages = client.chat.completions.create, [{"role": "user", "content": row["question"]}]
        drafts = await asyncio.gather(
            ask(model="policy", messages=messages, temperature=0),
            ask(model="policy", messages=[{"role": "user", "content": "Any idea?"}], max_tokens=2),
        )
        messages += [drafts[0].choices[0].message, {"role": "user", "content": "Sure?"}]
        chunks = [chunk async for chunk in await ask(model="policy", messages=messages, stream=True)]
    return sum(map(ord, "".join(chunk.choices[0].delta.content or "" for chunk in chunks))) % 97 / 97


def test_the_openai_client_drives_a_run_that_repeats(agentic, capsys):
    keys = agentic | {"env": None, "agent": solve, "steps": 2, "batch_size": 2, "rollout.group_size": 2}
    outcome = burnish.train(keys)
    assert capsys.readouterr().err.count("asks for temperature=0.0, and gets the run's 1.0") == 1
    for line in outcome.metrics:
        assert line["turns"] == 3 and line["logprob_gap"] < 1e-3 and line["grad_norm"] > 0 and not line["failed"]
        assert line["completion_length"] <= 6 + 2 + 6 and line["reward"] == line["reward/agent"]
    samples = tiny.read_jsonl(outcome.output / "samples.jsonl")
    assert all(sum("sampled" in message for message in sample["messages"]) == 3 for sample in samples)
    again = burnish.train(keys, output="again")
    assert [line["reward"] for line in again.metrics] == [line["reward"] for line in outcome.metrics]


def test_a_plain_function_with_tools_of_its_own_is_one_unbranched_episode(play, monkeypatch):
    say(monkeypatch, call("add", '{ "a":1 }'), "Done")
    schema = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}

    def agent(row, base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            settings = {"model": "policy", "tools": [{"type": "function", "function": schema}]}
            asked = client.chat.completions.create(messages=QUESTION, **settings).choices[0].message
            result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "2"}
            client.chat.completions.create(messages=[*QUESTION, asked, result], **settings)
        return json.loads(asked.tool_calls[0].function.arguments)["a"]

    episode, _ = play(agent=agent, data=[{"context": "not in any prompt"}])
    assert (episode.score.total, episode.dialogue.tool_calls, episode.sequence.branch_starts) == (1, 1, ())
    trained = tiny.make_tokenizer().decode(episode.sequence.ids[episode.sequence.trained])
    assert trained == call("add", '{ "a":1 }') + "</s>Done</s>"


def asking(times, then):
    def agent(row, base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            for _ in range(times):
                client.chat.completions.create(model="policy", messages=QUESTION)
        return then()

    return agent


def test_an_agent_that_never_stops_is_truncated(play, monkeypatch):
    say(monkeypatch, "Hm")
    episode, _ = play(agent=asking(100, lambda: 1.0), **{"rollout.max_turns": 2})
    assert (len(episode.samples), episode.truncated, episode.score.total) == (2, True, 0)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (asking(1, lambda: 1 / 0), "agent: ZeroDivisionError"),
        (asking(0, lambda: 1.0), "never called the model"),
        (asking(1, lambda: "good"), "not a finite number"),
        (asking(1, lambda: None), "every reward returned None"),
        (lambda *_: time.sleep(3), "no result within 0.3 s"),
    ],
)
def test_an_agent_that_fails_is_never_a_zero(play, monkeypatch, agent, message):
    say(monkeypatch, "Hm")
    episode, _ = play(agent=agent, **{"rollout.tool_timeout": 0.3} if "within" in message else {})
    assert episode.score.total is None and message in episode.score.error
