"""Sampling outside a run."""

from functools import partial

import pytest

from burnish.config.loading import load_config
from burnish.config.sections import Rollout
from burnish.data.template import Template
from burnish.sampling import builtin
from burnish.sampling.sampler import Sampler

from support import tiny

PROMPTS = [sequence.ids for sequence in tiny.branching_sequences()]
MANY_ENDS = list(range(3, 30))  # so that samples finish at different times


def sampler_of(model, cache_tokens=10**5, engine="builtin"):
    config = load_config({"model": "unused", "data": "unused"})
    return Sampler(model, Template(model.info.tokenizer, config.prompting, model.info.eos_ids), cache_tokens, engine)


def write(model, prompts=PROMPTS, cache_tokens=10**5, key=(0,), engine="builtin", **settings):
    settings = {"group_size": 3, "max_new_tokens": 12, **settings}
    return sampler_of(model, cache_tokens, engine).complete(prompts, Rollout(**settings), key)


def ids_of(written):
    return [sample.ids for sample in written]


write_singly = partial(write, group_size=1)


def assert_stock_samples(model, written, atol=1e-4, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtin, "decodes_on_device", lambda _: False)
        expected = write_singly(model, **settings)
    assert ids_of(written) == ids_of(expected)
    for sample, other in zip(written, expected, strict=True):
        assert sample.logprobs == pytest.approx(other.logprobs, abs=atol)


SETTINGS = [
    {"temperature": 0.7, "min_new_tokens": 6},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.5, "min_new_tokens": 3},
    {"temperature": 0, "stop": ["a", "e", "o"]},
]
