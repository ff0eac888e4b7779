"""The step that CUDA graphs record, with stand-ins for the recording and for the kernel of test_paged.py."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from burnish.objectives.terms import Outputs
from burnish.sampling import builtin, draw, graphs, weights
from burnish.sampling import kv_cache as cache

from support import tiny
from support.completions import MANY_ENDS, PROMPTS, SETTINGS, assert_stock_samples, ids_of, write_singly

paged = pytest.importorskip("burnish.sampling.paged")
WAITS = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh", "masked_select", "equal")


class Trace(TorchDispatchMode):
    """What a graph would fix: each operation, its constants, its shapes and the addresses that come from outside."""

    def __init__(self):
        super().__init__()
        self.calls, self.own = [], {}

    def describe(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.shape, value.stride(), value.untyped_storage().data_ptr() in self.own or value.data_ptr()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation.overloadpacket.__name__ in WAITS:
            raise RuntimeError(f"{operation} waits for the device")
        inputs = tree_leaves((arguments, keywords))
        self.calls.append((operation, [self.describe(value) for value in inputs]))
        output = operation(*arguments, **keywords or {})
        given = {value.untyped_storage().data_ptr() for value in inputs if isinstance(value, torch.Tensor)}
        made = (value for value in tree_leaves(output) if isinstance(value, torch.Tensor))
        self.own |= {at: value for value in made if (at := value.untyped_storage().data_ptr()) not in given}
        return output


def attend(layer, paths, table, query, key, value):
    """`paged.attend` with masks, since Triton's interpreter would take minutes."""
    (slot, position, home, path), scoring = table.T, layer.scoring
    depths, earlier = torch.arange(paths.shape[1]), torch.arange(layer.keys.shape[2])
    prompt, context = (position - slot)[:, None], []
    for of_prompts, own, new in ((layer.prompt_keys, layer.keys, key), (layer.prompt_values, layer.values, value)):
        stored = (
            torch.zeros_like(own)
            .transpose(1, 2)
            .index_put((home, slot), new.transpose(0, 1) * (position > 0)[:, None, None], True)
        )
        written = torch.zeros_like(own[:, 0, :, 0]).index_put((home, slot), (position > 0).to(own), True) > 0
        own.copy_(torch.where(written[:, None, :, None], stored.transpose(1, 2), own))
        whole = torch.cat([of_prompts[:, paths[path]], own[home].transpose(0, 1)], 2)
        context.append(whole.repeat_interleave(len(query) // len(key), 0))
    ages = torch.cat([torch.where(depths < prompt, position[:, None] - depths, -1), slot[:, None] - earlier], 1)
    scores = (context[0] @ query[..., None])[..., 0] * scoring.scale
    scores = scoring.cap * (scores / scoring.cap).tanh() if scoring.cap else scores
    scores = scores.masked_fill((ages < 0) | (ages >= (scoring.window or 2**30)), -torch.inf)
    return (scores.softmax(-1)[:, :, None] @ context[1])[:, :, 0]


class StandIn:
    """Replays by calling the step again, into the same output, and insists that it does just what it did first."""

    def __init__(self):
        self.buckets, self.replays = [], 0

    def capture(self, step, rows):
        with Trace() as first:
            output = step()
        self.buckets.append(rows)

        def replay():
            self.replays += 1
            with Trace() as again:
                states = step()
            assert again.calls == first.calls
            return output.copy_(states)

        return replay


@pytest.fixture
def recorder(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("test_gpu.py records real graphs")
    recorder = StandIn()
    monkeypatch.setattr(paged, "attend", attend)
    monkeypatch.setattr(builtin, "_STEPS_AHEAD", 4)
    monkeypatch.setattr(builtin, "can_compile", lambda _: False)
    monkeypatch.setattr(builtin, "decodes_on_device", lambda _: True)
    monkeypatch.setattr(builtin, "Recorder", lambda _: recorder)
    monkeypatch.setattr(graphs, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(cache, "_flash", cache._portable)  # as on CUDA
    monkeypatch.setattr(weights, "can_pack", lambda _: False)
    monkeypatch.setitem(cache._ROWS_PER_CALL, "cpu", 3)
    return recorder


@pytest.mark.parametrize(  # in a small cache, samples wait and join in several waves
    ("architecture", "cache_tokens"), [("qwen3", 120), ("biased", 10**5), ("window", 120), ("capped", 10**5)]
)
def test_the_static_step_draws_what_the_stock_decoder_draws(model_of, recorder, capsys, architecture, cache_tokens):
    model = tiny.load(model_of(architecture), rollout={"eos_ids": MANY_ENDS})
    written = write_singly(model, cache_tokens=cache_tokens)
    assert "CUDA graphs" not in capsys.readouterr().err
    assert len({len(ids) for ids in ids_of(written)}) > 3
    assert len(set(recorder.buckets)) > 1
    assert_stock_samples(model, written, cache_tokens=cache_tokens)


def test_a_bucket_is_captured_once_and_sees_the_adapter(llama, recorder):
    model = tiny.load(llama, lora={"rank": 2, "alpha": 8, "targets": "all-linear"})
    for weight in model.trainable().values():
        weight.data += 0.1 * torch.randn_like(weight)
    written = write_singly(model, min_new_tokens=12)
    assert recorder.buckets == [2, 8]  # the probe's, and one for every length of the answers
    assert recorder.replays == 3 + 11
    assert_stock_samples(model, written, min_new_tokens=12)


@pytest.mark.parametrize("settings", SETTINGS)
def test_steps_that_the_host_has_not_read_count_for_every_rule(llama, recorder, settings):
    model = tiny.load(llama, rollout={"eos_ids": list(range(3, 60))})
    settings = {"prompts": PROMPTS[-2:], "group_size": 2, "max_new_tokens": 9, **settings}
    assert_stock_samples(model, write_singly(model, **settings), **settings)


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.9, 0.999])
def test_bisection_finds_the_nucleus_that_sorting_finds(top_p):
    logits = torch.randn(9, 500, generator=torch.Generator().manual_seed(0)) * torch.arange(9)[:, None] ** 2
    weights = logits.round().softmax(-1)  # with ties, from flat to nearly certain
    ordered = weights.sort(descending=True).values
    expected = ordered.gather(1, (ordered.double().cumsum(-1) < top_p).sum(-1, keepdim=True))
    assert torch.equal(draw._bisected_floor(weights, top_p), expected)


def test_joined_projections_give_what_separate_ones_do(model_of, monkeypatch):
    model, sequences = tiny.load(model_of("qwen2"), dtype=torch.bfloat16), tiny.branching_sequences()
    expected = model.infer(sequences, Outputs(), 10**5)
    monkeypatch.setattr(weights, "_JOINING_DEVICES", ("cpu",))
    layer = model.network.model.layers[0]
    with weights.prepared_weights(model):
        assert len(layer.self_attn.joined_weights[1]) == 64 and len(layer.mlp.joined_weights[0]) == 128
        actual = model.infer(sequences, Outputs(), 10**5)
    torch.testing.assert_close([r.logprobs for r in actual], [r.logprobs for r in expected], atol=0.02, rtol=0)
    assert not hasattr(layer.mlp, "joined_weights")


def test_a_model_that_waits_for_the_device_falls_back(llama, recorder, capsys):
    model = tiny.load(llama)
    model.network.model.norm.register_forward_hook(lambda _, __, output: output + 0 * output.max().item())
    written = write_singly(model)
    assert capsys.readouterr().err.count("without CUDA graphs, which is slower, because capture raised") == 1
    assert_stock_samples(model, written)


def test_the_probe_refuses_a_replay_that_ignores_its_inputs(llama, recorder, capsys):
    recorder.capture = lambda step, rows: StandIn().capture(step, rows)().clone
    model = tiny.load(llama)
    written = write_singly(model)
    assert capsys.readouterr().err.count("their results differ") == 1
    assert_stock_samples(model, written, atol=0)


def test_a_capture_that_fails_in_a_rollout_loses_no_sample(llama, recorder, capsys):
    def capture(step, rows):
        if len(recorder.buckets) == 2:
            with Trace():
                step()
            raise torch.OutOfMemoryError("no room")
        return StandIn.capture(recorder, step, rows)

    recorder.capture, model = capture, tiny.load(llama, rollout={"eos_ids": MANY_ENDS})
    written = write_singly(model, cache_tokens=100)
    assert capsys.readouterr().err.count("no room") == 1
    assert_stock_samples(model, written, cache_tokens=100)
