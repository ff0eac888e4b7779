"""Episodes on two ranks. Where they share one model, the first plays and the other follows."""

import asyncio
from functools import partial

import torch
import torch.distributed as dist

from burnish.algorithms.models import policy_spec
from burnish.config.loading import load_config
from burnish.engine.loading import load_model
from burnish.errors import InputError
from burnish.model.hardware import Hardware
from burnish.model.info import read_model_info
from burnish.parallel.launcher import launch
from burnish.parallel.mesh import arranged
from burnish.sampling import event_loop
from burnish.sampling.samples import SamplingParams

from support import tiny
from support.completions import MANY_ENDS, PROMPTS, assert_logprobs_of, episodes, ids_of, sampler_of
from support.families import stock_network
from support.layouts import PRELOAD, SHAPE

LAYOUTS = {"tensor": {"tensor": 2}, "pipeline": {"pipeline": 2}, "sharded": {"data": 2, "shard": "full"}}


def under(layout, path):
    config = load_config({"model": path, "data": "unused", "rollout.eos_ids": MANY_ENDS, "parallel": layout})
    with arranged(config.parallel):
        model = load_model(read_model_info(policy_spec(config)), Hardware(torch.device("cpu")), 256, config.parallel)
        sampler = sampler_of(model, 70)  # so that the ranks must also evict alike

        async def give_up(index):
            task = asyncio.create_task(sampler.generate(PROMPTS[0], SamplingParams(200, 200), (index,)))
            await asyncio.sleep(0.03)
            task.cancel()
            await asyncio.sleep(0.03)  # with nothing to sample
            return dist.get_rank()

        async def fail(index):
            await sampler.generate(PROMPTS[0], SamplingParams(2), (index,))
            if index:
                raise InputError("a bad row")

        try:
            sampler.run(range(2), fail)
        except InputError as error:
            return str(error), sampler.run(range(2), give_up), episodes(sampler, prompts=PROMPTS[:3])


def on_a_rank(path):
    event_loop._LONGEST_SILENCE = 0.01
    both = [None, None]
    dist.all_gather_object(both, {name: under(layout, path) for name, layout in LAYOUTS.items()})
    return both


def test_every_rank_gets_the_episodes_of_one_process_and_their_errors(tmp_path):
    path = tiny.make_model(tmp_path / "model", **SHAPE)
    expected = episodes(sampler_of(tiny.load(path, rollout={"eos_ids": MANY_ENDS})), prompts=PROMPTS[:3])
    for found in launch(partial(on_a_rank, path), 2, "cpu", 120, PRELOAD):
        for name, (error, players, samples) in found.items():
            assert (error, players) == ("a bad row", [0, 1] if name == "sharded" else [0, 0])
            assert ids_of(samples) == ids_of(expected)
            assert_logprobs_of(stock_network(path), samples)
