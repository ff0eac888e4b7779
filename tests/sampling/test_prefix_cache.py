"""The paged KV cache over several turns: what is computed, what is evicted, and that no result depends on either."""

import asyncio
import threading
from itertools import pairwise

import numpy as np
import pytest

from burnish.config.sections import Rollout
from burnish.data.tree import tree_size
from burnish.sampling import builtin, compiled, event_loop
from burnish.sampling.samples import SamplingParams

from support import tiny
from support.completions import MANY_ENDS, PROMPTS, assert_logprobs_of, episodes, ids_of, sampler_of, write
from support.families import make_family, stock_network

FAMILIES = ["qwen3_5", "lfm2"]


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """So that a busy machine does not split the batches. No episode here is slow unless it says so."""
    monkeypatch.setattr(event_loop, "_PATIENCE", 10)
    monkeypatch.setattr(event_loop, "_LONGEST_SETTLING", 10)
    monkeypatch.setattr(compiled, "_PREFILL_ROWS", 12)
    monkeypatch.setattr(compiled, "_prefills_faster", lambda: True)


@pytest.fixture
def model(llama):
    return tiny.load(llama, rollout={"eos_ids": MANY_ENDS})


def watched(sampler):
    """The number of rows in each pass."""
    decoder, passes = sampler._backend.decoder, {"prefill": [], "decode": [], "capacity": []}
    prefill, decode = decoder.prefill, decoder.decode

    def note(kind, rows):
        passes[kind].append(len(rows))
        passes["capacity"].append(decoder.cache.capacity)

    decoder.prefill = lambda batch: note("prefill", batch.rows) or prefill(batch)
    decoder.decode = lambda rows: note("decode", rows) or decode(rows)
    return passes


@pytest.mark.parametrize("name", ["llama", "window", "capped", "recurrent", *FAMILIES])
def test_turns_equal_the_models_own_forward_and_no_token_is_computed_twice(model_of, tmp_path, name):
    path = make_family(tmp_path / name, name) if name in FAMILIES else model_of(name)
    model = tiny.load(path, rollout={"eos_ids": MANY_ENDS})
    sampler = sampler_of(model)
    passes, samples = watched(sampler), episodes(sampler)
    assert model.backend and len({len(sample.ids) for sample in samples}) > 2
    assert_logprobs_of(stock_network(path), samples)
    # Episodes that draw the same first tokens decode them apart, so only prefilled tokens are shared.
    first_prompts = tree_size([sample.prompt for sample in samples[::3]])
    turns = pairwise(samples)
    added = [len(b.prompt) - len(a.prompt) - len(a.ids) + 1 for i, (a, b) in enumerate(turns) if i % 3 < 2]
    assert sum(passes["prefill"]) == sum(sample.prefilled for sample in samples) == first_prompts + sum(added)
    assert sum(passes["decode"]) == sum(len(sample.ids) - 1 for sample in samples)
    # A cache that is too small changes only the work.
    again = episodes(sampler_of(model, 70))
    assert ids_of(again) == ids_of(samples) and sum(sample.prefilled for sample in again) > sum(passes["prefill"])
    assert_logprobs_of(stock_network(path), again)


def test_turns_equal_the_eager_fallback(llama, model):
    plain = tiny.load(llama, forward="plain", rollout={"eos_ids": MANY_ENDS})
    assert ids_of(episodes(sampler_of(model))) == ids_of(episodes(sampler_of(plain)))


def test_turns_that_end_together_are_prefilled_in_one_pass(model):
    sampler = sampler_of(model)
    passes, samples = watched(sampler), episodes(sampler, SamplingParams(5, 5), tool=lambda: asyncio.to_thread(int))
    assert len(passes["prefill"]) == 3 and passes["decode"] == [len(samples) // 3] * 3 * 4


@pytest.mark.parametrize("name", ["llama", "recurrent"])
def test_a_history_that_is_cut_or_rewritten_shares_what_it_can(model_of, name):
    sampler, params = sampler_of(tiny.load(model_of(name))), SamplingParams(6, 6)

    async def play(_):
        first = await sampler.generate(prompt := np.arange(40, 60), params, (0,))
        whole = np.array([*prompt, *first.ids])
        others = [prompt, whole[:23], [*whole[:22], 99, 98], whole[:-1], prompt[:1]]
        return [first] + [await sampler.generate(ids, params, (1, place)) for place, ids in enumerate(others)]

    [samples] = sampler.run([0], play)
    assert_logprobs_of(stock_network(model_of(name)), samples)
    # A known token is computed again only for its hidden state, or from the last recurrent state that was kept.
    assert [sample.prefilled for sample in samples] == {"llama": [20, 0, 1, 2, 1, 1], "recurrent": [20, 0, 3, 4, 2, 1]}[
        name
    ]


@pytest.mark.parametrize("name", ["llama", "recurrent"])
def test_a_full_cache_preempts_and_stays_within_its_size(model_of, monkeypatch, name):
    monkeypatch.setattr(builtin, "_HEADROOM", 1)
    model, params = tiny.load(model_of(name)), SamplingParams(40, 40)
    found = []
    for size in (10**5, 80):
        sampler = sampler_of(model, size)
        passes = watched(sampler)
        found.append(sampler.run(range(4), lambda i, s=sampler: s.generate(np.arange(40, 50), params, (i,))))
    assert ids_of(found[0]) == ids_of(found[1])
    assert max(passes["capacity"]) == 80 and max(passes["decode"]) > 1
    assert sum(sample.prefilled for sample in found[1]) > 10 == sum(sample.prefilled for sample in found[0])


def test_waiting_samples_take_the_rows_of_finished_ones_and_find_their_prompt(model, monkeypatch):
    monkeypatch.setitem(builtin._MOST_ROWS, "cpu", 4)
    sampler, prompts = sampler_of(model), [np.array([*range(40, 60), tail], np.int32) for tail in (70, 71)]
    passes = watched(sampler)
    samples = sampler.complete(prompts, Rollout(group_size=8, max_new_tokens=12), (0,))
    lengths = [len(sample.ids) - 1 for sample in samples]
    assert passes["prefill"] == [21, 1] and max(passes["decode"]) == 4
    assert len(passes["decode"]) < sum(max(lengths[start : start + 4]) for start in range(0, 16, 4))  # fixed batches


def test_memory_follows_the_tokens_that_exist_and_is_freed(model):
    sampler = sampler_of(model)
    passes, cache = watched(sampler), sampler._backend.decoder.cache
    samples = sampler.complete(PROMPTS, Rollout(group_size=3, max_new_tokens=10**4), (0,))
    tokens = tree_size(PROMPTS) + sum(len(sample.ids) + 16 for sample in samples)
    assert max(passes["capacity"]) <= 1.5 * tokens
    assert cache.used == 0 and not any(layer.keys.untyped_storage().nbytes() for layer in cache.layers)


def test_a_cancelled_request_stops_and_frees_its_pages(llama):
    sampler, long = sampler_of(tiny.load(llama), 300), SamplingParams(200, 200)
    passes, backend = watched(sampler), sampler._backend
    step, started, gone = backend.step, asyncio.Event(), threading.Event()

    def held_step(requests):
        if len(requests[0].sample.ids) == 2:
            assert gone.wait(30)
        step(requests)

    async def play(_):
        task = asyncio.create_task(sampler.generate(PROMPTS[0], long, (0,), lambda *_: started.set()))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        gone.set()
        sample = await sampler.generate(PROMPTS[0], SamplingParams(1), (1,))
        return sample.prefilled, backend._prefixes.room

    backend.step = held_step
    assert sampler.run([0], play) == [(0, 300 - len(PROMPTS[0]))]
    assert len(passes["decode"]) <= 2


@pytest.mark.parametrize("seed", range(4))
def test_random_requests_in_a_small_cache_equal_the_models_own_forward_and_leak_no_page(model_of, monkeypatch, seed):
    monkeypatch.setattr(builtin, "_HEADROOM", 2)
    monkeypatch.setattr(builtin, "_PAGES_AT_ONCE", 3)
    path = model_of(["llama", "recurrent"][seed % 2])
    sampler, known = sampler_of(tiny.load(path), [40, 150][seed // 2]), [[40, 41, 42]]

    async def play(index):
        rng, samples = np.random.default_rng([seed, index]), []
        for turn in range(5):
            base = known[rng.integers(len(known))]
            ids = [*base[: rng.integers(1, min(len(base), 30) + 1)], *rng.integers(40, 42, rng.integers(3))]
            samples.append(
                await sampler.generate(ids, SamplingParams(int(rng.integers(1, 14)), top_k=2), (index, turn))
            )
            known.append([*ids, *samples[-1].ids])
        return samples

    backend, forget, rooms = sampler._backend, sampler._backend.decoder.cache.clear, []

    def clear():
        for row in list(backend._running.values()):
            backend._leave(row)
        rooms.append(backend._prefixes.room)
        forget()

    backend.decoder.cache.clear = clear
    assert_logprobs_of(stock_network(path), [sample for samples in sampler.run(range(6), play) for sample in samples])
    assert rooms == [backend.decoder.cache.limit]


def test_a_single_turn_is_bit_identical_from_call_to_call(model):
    sampler, settings = sampler_of(model, 90), Rollout(group_size=3, max_new_tokens=12)
    episodes(sampler)
    assert [s.logprobs for s in sampler.complete(PROMPTS, settings, (0,))] == [
        s.logprobs for s in write(model, cache_tokens=90)
    ]
