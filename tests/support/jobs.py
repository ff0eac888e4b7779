"""Loaded jobs, driven one step at a time."""

from burnish.config.loading import load_config
from burnish.observe.trace import Trace
from burnish.sampling.builtin import TreeSampler
from burnish.training.job import Job
from burnish.training.loaded import LoadedJob


def loaded(keys, checkpoint=None, **changes):
    job = Job(load_config(keys | changes))
    run = LoadedJob(job, Trace(), checkpoint)
    run.job = job
    return run


def batch_of(run, step=1):
    """The next batch. Under RL, each call moves on."""
    return run.batches.next(step)[0]


def backward(run, micro_tokens=None, batch=None, step=1):
    """Accumulates the gradients of one step, with no update, and returns its metrics."""
    batch = batch or batch_of(run, step)
    for engine in run.run.engines.values():
        engine.micro_tokens = micro_tokens or engine.micro_tokens
    return run.algorithm.backward(batch, step)


def sequences_of(batch):
    return [sequence for group in batch.groups for sequence in group]


def column(outcome, name):
    return [line[name] for line in outcome.metrics]


def script(monkeypatch, answers):
    """Makes the sampler give these ids, in turn."""

    def step(_, requests):
        for index, request in enumerate(requests):
            for token in answers[index % len(answers)]:
                request.append(token, -1.0)
            request.sample.finished = True

    monkeypatch.setattr(TreeSampler, "step", step)


VARIANTS = {
    "pretrain": {"method": "pretrain", "max_length": 16},
    "sft": {"method": "sft"},
    "reward": {"method": "reward", "reward_model": {"regularization": 0.01, "normalizer": "running"}},
    "token-wise": {"method": "reward", "reward_model": {"loss": "token", "normalizer": "moving_average"}},
    "cost": {"method": "reward", "reward_model": {"kind": "cost"}},
    "score-lm": {"method": "reward", "lm_coef": 0.1},
    "dpo": {"method": "dpo", "dpo": {"sft_weight": 0.1}},
    **{name: {"method": "dpo", "dpo": {"variant": name}} for name in ("ipo", "simpo", "orpo")},
    "rrhf": {"method": "rrhf"},
    "stable_alignment": {"method": "stable_alignment"},
}
