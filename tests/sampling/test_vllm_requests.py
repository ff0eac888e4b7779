"""Requests that come and go on real vLLM. See test_vllm.py for how to run these."""

import asyncio
import os
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

import burnish
from burnish.config.loading import load_config
from burnish.data.template import Template
from burnish.sampling.samples import SamplingParams
from burnish.sampling.vllm_engine import VllmEngine
from burnish.sampling.weight_sync import publish, tensors_of

from support import agents, tiny
from support.jobs import column

pytestmark = pytest.mark.vllm


@pytest.fixture
def keys(tmp_path):
    model = tiny.make_model(tmp_path / "model", hidden_size=128, head_dim=64)  # vLLM's kernels take no smaller heads
    rollout = {"engine": "vllm", "python": os.environ.get("VLLM_PYTHON", sys.executable)}
    return {"model": model, "data": [{"prompt": "Count. " * 40}], "precision": "fp32", "rollout": rollout}


def test_concurrent_requests_have_their_own_parameters_and_a_cache_that_an_update_empties(keys):
    model, config = tiny.load(keys["model"], longest=512), load_config(keys)
    stock = tiny.transformers.AutoModelForCausalLM.from_pretrained(keys["model"]).requires_grad_(False)
    template, prompt = Template(model.info.tokenizer, config.prompting, model.info.eos_ids), np.arange(3, 260)
    buckets = []
    publish(model, 0, prompt, buckets.append)
    settings = [{"temperature": 0}, {"temperature": 0.5, "top_p": 0.7}, {"temperature": 1.5, "presence_penalty": 1}]
    requests = [SamplingParams(12, 12, top_logprobs=3, **own) for own in settings]
    requests.append(SamplingParams(200, stop=tuple("aeiou0123456789")))

    with closing(VllmEngine(config.rollout, model.info, template, model.hardware, 512)) as engine:
        engine.load(map(tensors_of, buckets))
        sampler = engine.sampler

        async def play(_):
            streamed = asyncio.Queue()
            long = SamplingParams(250, 250)
            left = asyncio.create_task(sampler.generate(prompt, long, (9,), lambda *token: streamed.put_nowait(token)))
            await streamed.get()
            samples = await asyncio.gather(*(sampler.generate(prompt, params, (0,)) for params in requests))
            left.cancel()
            return samples, streamed.qsize()

        async def once(_):
            return await sampler.generate(prompt, requests[0], (0,))

        [(samples, streamed)] = sampler.run([None], play)
        engine.load(map(tensors_of, buckets))  # which fails if vLLM still runs the cancelled request
        [again] = sampler.run([None], once)

    assert 0 < streamed < 249
    for sample, params in zip(samples, requests, strict=True):
        rows, own = tiny.logprobs_by_hand(stock, sample.as_sequence(), params.temperature or 1.0)
        assert sample.logprobs == pytest.approx(own.tolist(), abs=1e-3)
        assert 0 < sample.prefilled < len(prompt) / 2
        if params.top_logprobs:
            top, found = rows.topk(3), torch.tensor(sample.top_logprobs)
            assert torch.equal(found[..., 0].long(), top.indices) and found[..., 1].allclose(top.values, atol=1e-3)
    assert samples[0].ids == [top[0][0] for top in samples[0].top_logprobs] == again.ids
    assert sum(map(samples[3].text.count, requests[3].stop)) == 1 and samples[3].text.endswith(requests[3].stop)
    assert again.prefilled == len(prompt)


def test_a_multi_turn_run_agrees_with_the_trainer_and_reuses_its_histories(keys):
    sizes = {"group_size": 4, "max_new_tokens": 8, "temperature": 0.8}
    outcome = burnish.train(
        keys, env=f"{agents.__file__}:Echo", rollout=sizes, steps=3, batch_size=1, optim={"lr": 1e-3}
    )
    print(*(column(outcome, name) for name in ("logprob_gap", "turns", "prefill_tokens")))
    assert all(0 < gap < 1e-3 for gap in column(outcome, "logprob_gap")) and all(column(outcome, "grad_norm"))
    for turns, prefilled in zip(column(outcome, "turns"), column(outcome, "prefill_tokens"), strict=True):
        assert turns >= 2 and 280 < prefilled < 280 * 4 * turns / 2  # the prompt has over 280 tokens
