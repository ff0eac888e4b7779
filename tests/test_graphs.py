"""The step that CUDA graphs record, with a stand-in for the recording. Triton's interpreter runs the kernel."""

from functools import partial

import pytest
import test_sampler
import tiny
import torch
from test_sampler import MANY_ENDS, ids_of
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from burnish.rollout import builtin, cache, graphs, weights

paged = pytest.importorskip("burnish.rollout.paged")
write = partial(test_sampler.write, group_size=1)  # the interpreter is slow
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


class Launcher:
    """A launch is one call in the trace, whatever the interpreter does to run it."""

    kernel = paged._attend

    def __getitem__(self, grid):
        def launch(*arguments, **constants):
            trace = _get_current_dispatch_mode()
            trace.calls.append((grid, constants, [trace.describe(value) for value in arguments]))
            with _disable_current_modes():
                self.kernel[grid](*arguments, **constants)

        return launch


class StandIn:
    """Replays by calling the step again, into the same output, and insists that it does just what it did first."""

    def __init__(self):
        self.buckets, self.replays = [], 0

    def capture(self, step):
        with Trace() as first:
            output = step()
        self.buckets.append(step.args[0])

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
    monkeypatch.setattr(paged, "_attend", Launcher())
    monkeypatch.setattr(builtin, "can_compile", lambda _: False)
    monkeypatch.setattr(builtin, "can_capture", lambda _: True)
    monkeypatch.setattr(graphs, "Recorder", lambda _: recorder)
    monkeypatch.setattr(graphs, "_FEWEST_ROWS", 2)
    monkeypatch.setattr(cache, "_flash", cache._portable)  # as on CUDA
    monkeypatch.setattr(weights, "can_pack", lambda _: False)
    monkeypatch.setitem(cache._ROWS_PER_CALL, "cpu", 3)
    return recorder


def assert_stock_samples(model, written, atol=1e-4, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtin, "can_capture", lambda _: False)
        expected = write(model, **settings)
    assert ids_of(written) == ids_of(expected)
    for (sample, _), (other, _) in zip(written, expected, strict=True):
        assert sample.logprobs == pytest.approx(other.logprobs, abs=atol)


@pytest.mark.parametrize(  # in a small cache, samples wait and join in several waves
    ("architecture", "cache_tokens"), [("qwen3", 120), ("biased", 10**5), ("window", 120), ("capped", 10**5)]
)
def test_the_static_step_draws_what_the_stock_decoder_draws(model_of, recorder, capsys, architecture, cache_tokens):
    model = tiny.load(model_of(architecture), rollout={"eos_ids": MANY_ENDS})
    written = write(model, cache_tokens=cache_tokens)
    assert "CUDA graphs" not in capsys.readouterr().err
    assert len({len(ids) for ids in ids_of(written)}) > 3
    assert len(set(recorder.buckets)) > 1
    assert_stock_samples(model, written, cache_tokens=cache_tokens)


def test_a_bucket_is_captured_once_and_sees_the_adapter(llama, recorder):
    model = tiny.load(llama, lora={"rank": 2, "alpha": 8, "targets": "all-linear"})
    for weight in model.trainable().values():
        weight.data += 0.1 * torch.randn_like(weight)
    written = write(model, min_new_tokens=12)
    assert recorder.buckets == [2, 7]  # the probe's, and one for every length of the answers
    assert recorder.replays == 3 + 11
    assert_stock_samples(model, written, min_new_tokens=12)


def test_a_model_that_waits_for_the_device_falls_back(llama, recorder, capsys):
    model = tiny.load(llama)
    model.network.model.norm.register_forward_hook(lambda _, __, output: output + 0 * output.max().item())
    written = write(model)
    assert capsys.readouterr().err.count("without CUDA graphs, which is slower, because capture raised") == 1
    assert_stock_samples(model, written, atol=0)


def test_the_probe_refuses_a_replay_that_ignores_its_inputs(llama, recorder, capsys):
    recorder.capture = lambda step: StandIn().capture(step)().clone
    model = tiny.load(llama)
    written = write(model)
    assert capsys.readouterr().err.count("their results differ") == 1
    assert_stock_samples(model, written, atol=0)


def test_a_capture_that_fails_in_a_rollout_loses_no_sample(llama, recorder, capsys):
    def capture(step):
        if len(recorder.buckets) == 2:
            with Trace():
                step()
            raise torch.OutOfMemoryError("no room")
        return StandIn.capture(recorder, step)

    recorder.capture, model = capture, tiny.load(llama, rollout={"eos_ids": MANY_ENDS})
    written = write(model, cache_tokens=100)
    assert capsys.readouterr().err.count("no room") == 1
    assert_stock_samples(model, written, cache_tokens=100)
