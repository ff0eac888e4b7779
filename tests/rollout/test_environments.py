"""`burnish.Env`, and TRL's environment classes."""

import asyncio
import random
import sqlite3

import pytest

import burnish

from support import tiny
from support.agents import call, say


class Counter:
    """Written for TRL's `environment_factory`."""

    def reset(self, **kwargs) -> str:
        self.database = sqlite3.connect(":memory:")  # which works only in the thread that made it
        self.value, self.target = 0, kwargs["answer"] + 5
        return f" Reach {self.target}. ({random.random()})"

    def increment(self, step: int) -> int:
        """Adds to the counter.

        Args:
            step: How much.
        """
        self.value = self.database.execute("select ? + ?", (self.value, step)).fetchone()[0]
        return self.value

    async def get_reward(self) -> float:
        return float(self.value == self.target)

    def _private(self):
        pass


def test_a_class_of_trls_runs_unchanged(play, monkeypatch):
    say(monkeypatch, call("increment", '{"step": 5}'), "Done")

    def distance(environments, **_):
        return [-abs(env.value - env.target) for env in environments]

    episodes = play(2, env=Counter, reward=distance)
    assert [e.score.parts for e in episodes[::2]] == [{"env": 1, "distance": 0}, {"env": 0, "distance": -2}]
    assert [episode.score.total for episode in episodes] == [1, 1, -2, -2]
    openings = [episode.dialogue.messages[0]["content"] for episode in episodes]
    assert openings[0].startswith("What is 0 + 0? Reach 5. (") and len(set(openings)) == 4
    assert [episode.dialogue.messages[0]["content"] for episode in play(2, env=Counter)] == openings


def test_trl_itself_takes_that_class_and_finds_the_same_tools(llama, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from trl.chat_template_utils import qwen3_chat_template

    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "Count."}], "answer": 0}])
    trainer = trl.GRPOTrainer(
        llama,
        args=trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none"),
        train_dataset=rows,
        processing_class=tiny.make_tokenizer(qwen3_chat_template),
        environment_factory=Counter,
    )
    assert [tool.__name__ for tool in trainer.tools] == ["increment"]


def guess(log, fault=None):
    class Guess(burnish.Env):
        async def reset(self, secret, seed):
            self.secret = secret
            log.append(("reset", seed))
            if fault == "reset":
                raise OSError("no room")
            return "Guess."

        def step(self, reply):
            log.append(("step", reply))
            if fault and fault != "reset":
                return fault()
            won = self.secret in reply
            return burnish.Step([{"role": "user", "content": "No."}], reward=1.0 if won else -0.25, done=won)

        async def close(self):
            await asyncio.sleep(0)
            log.append(("close", getattr(self, "secret", None)))

    return Guess


def logged(log, kind):
    return [value for name, value in log if name == kind and value is not None]


def test_an_env_sees_every_reply_and_its_rewards_add_up(play, monkeypatch):
    say(monkeypatch, "cat", "a very long dog")
    log, rows = [], [{"secret": "very"}, {"secret": "dog"}]  # with no prompt
    won, _, lost, _ = play(2, env=guess(log), data=rows, **{"rollout.max_turns": 3, "rollout.max_new_tokens": 8})
    assert [m["content"] for m in won.dialogue.messages] == ["Guess.", "cat", "No.", "a very l"]
    assert (won.score.total, won.truncated) == (0.75, False)
    assert (lost.score.total, lost.truncated) == (-0.75, True)
    assert len(logged(log, "step")) == 10 and len(set(logged(log, "reset"))) == len(logged(log, "close")) == 4
    text = tiny.make_tokenizer().decode
    assert text(lost.sequence.ids) == "<s>u:Guess.</s>a:cat</s>u:No.</s>a:a very l</s>u:No.</s>a:a very l"
    assert text(lost.sequence.ids[lost.sequence.trained]) == "cat</s>a very la very l"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reset", f"env: OSError: no room ({__file__}, line"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: ("obs", 1.0, True), "step returned tuple, not a burnish.Step"),
        (lambda: burnish.Step("x", float("nan")), "not a finite number"),
        (lambda: burnish.Step([{"role": "assistant", "content": "x"}]), "an observation is text"),
        (burnish.Step, "step gave no observation"),
    ],
)
def test_a_crash_fails_its_episode_and_is_never_a_zero(play, monkeypatch, fault, message):
    say(monkeypatch, "cat")
    episodes = play(env=guess(log := [], fault), data=[{"secret": "cat"}], reward=tiny.checksum)
    assert [episode.score.total for episode in episodes] == [None, None] and message in episodes[0].score.error
    assert logged(log, "close") == ["cat", "cat"]


def test_environments_are_closed_when_the_sampler_fails(play, monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("burnish.sampling.builtin.TreeSampler.step", fail)
    with pytest.raises(KeyboardInterrupt):
        play(env=guess(log := []), data=[{"secret": "cat"}])
    assert len(logged(log, "close")) >= len(logged(log, "reset")) > 0


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_run_trains_on_the_episodes_that_did_not_crash(agentic, method):
    class Flaky(burnish.Env):
        def reset(self, seed, answer):
            assert answer != 2 and seed % 5

        def step(self, reply):
            return burnish.Step(reward=len(reply), done=True)

    outcome = burnish.train(agentic, env=Flaky, method=method, steps=1, shuffle=False, eval_data=agentic["data"])
    assert outcome.metrics[0]["failed"] >= 4 and outcome.metrics[0]["grad_norm"] > 0
    assert outcome.evaluations[-1]["failed"] >= 1


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (guess([]), r"line 1: env's reset needs 'secret', which is no column"),
        (burnish.Env, "no method step"),
        (dict, "no method reset"),
        (lambda size: None, "missing 1 required"),
        (type("Open", (Counter,), {"helper": lambda self: None}), "Start a method's name with _"),
    ],
)
def test_an_unusable_env_is_refused_before_the_model_loads(agentic, monkeypatch, env, message):
    monkeypatch.setattr("burnish.engine.model_engine.ModelEngine.load", pytest.fail)
    with pytest.raises(burnish.InputError, match=message):
        burnish.train(agentic, env=env)
