"""Sampling outside a run."""

from functools import partial

import numpy as np
import pytest
import torch

from burnish.config.loading import load_config
from burnish.config.sections import Rollout
from burnish.data.template import Template
from burnish.sampling import decoders
from burnish.sampling.sampler import Sampler
from burnish.sampling.samples import SamplingParams

from support import tiny

PROMPTS = [sequence.ids for sequence in tiny.branching_sequences()]
MANY_ENDS = list(range(3, 30))  # so that samples finish at different times


def sampler_of(model, cache_tokens=10**5, engine="builtin"):
    config = load_config({"model": "unused", "data": "unused"})
    return Sampler(model, Template(model.info.tokenizer, config.prompting, model.info.eos_ids), cache_tokens, engine)


def write(model, prompts=PROMPTS, cache_tokens=10**5, key=(0,), engine="builtin", **settings):
    settings = {"group_size": 3, "max_new_tokens": 12, **settings}
    return sampler_of(model, cache_tokens, engine).complete(prompts, Rollout(**settings), key)


def episodes(sampler, params=None, tool=None, prompts=PROMPTS[:3] * 2, turns=3):
    """The samples of each episode's turns. After each comes an observation, which differs between episodes."""

    async def play(index):
        ids, samples = prompts[index], []
        for turn in range(turns):
            samples.append(await sampler.generate(ids, params or SamplingParams(8), (index, turn)))
            ids = np.array([*ids, *samples[-1].ids, *range(100 + index, 103 + 2 * index)])
            if tool:
                await tool()
        return samples

    return [sample for samples in sampler.run(range(len(prompts)), play) for sample in samples]


@torch.no_grad()
def assert_logprobs_of(network, samples, atol=1e-4):
    for sample in samples:
        ids = torch.tensor([*sample.prompt, *sample.ids]).long()
        logprobs = network(ids[None], use_cache=False).logits[0, len(sample.prompt) - 1 : -1].log_softmax(-1)
        assert sample.logprobs == pytest.approx(logprobs[range(len(sample.ids)), sample.ids].tolist(), abs=atol)


def ids_of(written):
    return [sample.ids for sample in written]


write_singly = partial(write, group_size=1)


def assert_stock_samples(model, written, atol=1e-4, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoders, "decodes_on_device", lambda _: False)
        expected = write_singly(model, **settings)
    assert ids_of(written) == ids_of(expected)
    for sample, other in zip(written, expected, strict=True):
        assert sample.logprobs == pytest.approx(other.logprobs, abs=atol)


SETTINGS = [
    {"temperature": 0.7, "min_new_tokens": 6},
    {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.5, "min_new_tokens": 3},
    {"temperature": 0, "stop": ["a", "e", "o"]},
]
