import pytest

from burnish.rollout.local import Request

from support import agents, jobs, tiny


@pytest.fixture(scope="session")
def long_llama(tmp_path_factory):
    """With room for tools' schemas at a token a byte."""
    return tiny.make_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.fixture
def agentic(grpo):
    return {key: value for key, value in grpo.items() if key != "reward"} | {"env": f"{agents.__file__}:Echo"}


@pytest.fixture
def play(agentic, long_llama):
    """The episodes of the first `prompts` rows."""

    def play(prompts=1, **keys):
        defaults = {"model": long_llama, "env": None, "rollout.group_size": 2, "rollout.max_new_tokens": 400}
        run = jobs.loaded(agentic | defaults, **keys)
        with run.job as job:
            rollouts = run.batches._rollouts
            request = Request([job.data[index] for index in range(prompts)], job.config.rollout, (0,), 0)
            return [episode for group in rollouts.collect(rollouts.submit(request)).groups for episode in group]

    return play
