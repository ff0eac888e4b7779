"""`Sampler.run` and `Sampler.generate`: requests that come and go on an event loop."""

import asyncio
import signal
import threading

import numpy as np
import pytest
import torch
import transformers

from burnish.errors import InputError
from burnish.sampling.samples import SamplingParams

from support import tiny
from support.completions import MANY_ENDS, PROMPTS, ids_of, sampler_of, write

SHORT = SamplingParams(max_new_tokens=6)
MIXED = [
    SamplingParams(max_new_tokens=3, temperature=0),
    SamplingParams(max_new_tokens=9, temperature=0.7, top_p=0.8, top_logprobs=3),
    SamplingParams(max_new_tokens=12, min_new_tokens=8, top_k=5, repetition_penalty=1.4),
    SamplingParams(max_new_tokens=12, stop=("a", "e"), top_logprobs=1),
    SamplingParams(max_new_tokens=7, presence_penalty=0.5, frequency_penalty=1.0),
]


@pytest.fixture(scope="module")
def model(model_of):
    return tiny.load(model_of("llama"), rollout={"eos_ids": MANY_ENDS})


@pytest.fixture(scope="module")
def sampler(model):
    return sampler_of(model)


@pytest.mark.parametrize(("forward", "engine"), [("auto", "builtin"), ("plain", "builtin"), ("auto", "dummy")])
def test_generate_draws_what_complete_draws_from_the_same_seed(llama, forward, engine):
    model = tiny.load(llama, forward=forward)
    sampler = sampler_of(model, engine=engine)
    samples = sampler.run(range(3), lambda place: sampler.generate(PROMPTS[place], SHORT, (7, place, 0)))
    expected = write(model, PROMPTS[:3], key=(7,), group_size=1, max_new_tokens=6, engine=engine)
    assert [(sample.ids, sample.text) for sample in samples] == [(sample.ids, sample.text) for sample in expected]


def test_requests_with_different_parameters_share_a_batch_and_change_nothing_for_each_other(sampler):
    def play(index):
        return sampler.generate(PROMPTS[index], MIXED[index], (index,))

    together = sampler.run(range(len(MIXED)), play)
    alone = [sampler.run([index], play)[0] for index in range(len(MIXED))]
    assert ids_of(together) == ids_of(alone)
    for sample, other, params in zip(together, alone, MIXED, strict=True):
        assert sample.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        assert sum(map(len, sample.top_logprobs)) == params.top_logprobs * len(sample.ids)


def test_penalties_and_top_logprobs_equal_a_loop_over_the_models_own_forward(llama):
    network, sampler = transformers.AutoModelForCausalLM.from_pretrained(llama), sampler_of(tiny.load(llama))
    params = SamplingParams(20, temperature=0, presence_penalty=0.7, frequency_penalty=-0.9, top_logprobs=2)
    [sample] = sampler.run([0], lambda _: sampler.generate(PROMPTS[0], params, (0,)))
    assert len(set(sample.ids)) < len(sample.ids)
    logits = network(torch.tensor([[*PROMPTS[0], *sample.ids]]).long()).logits[0, len(PROMPTS[0]) - 1 :].detach()
    for place, (token, top) in enumerate(zip(sample.ids, sample.top_logprobs, strict=True)):
        counts = torch.bincount(torch.tensor(sample.ids[:place]).long(), minlength=logits.shape[1])
        assert token == (logits[place] - 0.7 * (counts > 0) + 0.9 * counts).argmax()
        values, tokens = logits[place].log_softmax(-1).topk(2)
        assert dict(top) == pytest.approx(dict(zip(tokens.tolist(), values.tolist(), strict=True)), abs=1e-4)


def test_tokens_are_streamed_on_the_event_loop_also_where_a_loop_runs_already(sampler):
    async def play(_):
        seen, thread = [], threading.current_thread()
        sample = await sampler.generate(PROMPTS[0], MIXED[1], (0,), lambda *t: seen.append((*t, thread.ident)))
        rows = zip(sample.ids, sample.logprobs, sample.top_logprobs, strict=True)
        return seen, [(*row, threading.get_ident()) for row in rows]

    async def notebook():
        return sampler.run([0], play)

    [(seen, expected)] = asyncio.run(notebook())
    assert seen == expected != []


def test_the_sampler_works_on_while_an_episode_sleeps(sampler):
    done = asyncio.Event()

    async def play(sleeps):
        samples = [await sampler.generate(PROMPTS[0], SHORT, (0,))]
        if sleeps:
            await asyncio.wait_for(done.wait(), 30)
            return len(samples)
        samples += [await sampler.generate(PROMPTS[turn], SHORT, (turn,)) for turn in (1, 2)]
        done.set()
        return len(samples)

    assert sampler.run([True, False], play) == [1, 3]


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_an_error_or_an_interrupt_cancels_the_others_and_lets_them_clean_up(sampler, failure):
    closed, main = [], threading.get_ident()

    async def play(index):
        try:
            await sampler.generate(PROMPTS[0], SHORT, (index,))
            if index == 0 and failure is ValueError:
                raise ValueError
            if index == 0:
                signal.pthread_kill(main, signal.SIGINT)
            await asyncio.sleep(30)
        finally:
            await asyncio.sleep(0.01 * index)
            closed.append(index)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(failure):
            sampler.run(range(3), play)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sorted(closed) == [0, 1, 2]
    assert sampler.run([0], lambda _: sampler.generate(PROMPTS[0], SHORT, (0,)))[0].finished


@pytest.mark.parametrize("ids", [[], [10**6], [-1], [5] * 10**5])
def test_a_bad_prompt_fails_its_own_request_only(sampler, ids):
    async def play(prompt):
        try:
            return (await sampler.generate(np.array(prompt), SHORT, (0,))).finished
        except InputError as error:
            return str(error)

    bad, good = sampler.run([ids, PROMPTS[0]], play)
    assert bad.startswith("A prompt has") and good is True
