"""Restated layers, and what a CPU can check of their compilation on CUDA."""

import contextvars
import shutil
from functools import cache

import pytest
import torch
from functorch.compile import nop
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

from burnish.data.groups import TokenSequence
from burnish.model import fusion, output_layer
from burnish.model.kernels import library
from burnish.objectives.terms import Outputs
from burnish.sampling import weights

from support import tiny
from support.completions import ids_of, write
from support.token_results import PORTABLE, results_and_gradients


def is_fused(model):
    return "forward" in vars(model.network.base_model.layers[0])


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "window", "capped", "scaled"])
def test_only_llama_shaped_layers_are_fused(model_of, architecture, capsys):
    assert is_fused(tiny.load(model_of(architecture))) == (architecture not in ("capped", "scaled"))
    assert not is_fused(tiny.load(model_of(architecture), forward="plain"))
    assert "own layers" not in capsys.readouterr().err


def test_layers_that_compute_something_else_stay_the_models_own(llama, monkeypatch, capsys):
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda heads: heads.flip(-1))
    model, sequences = tiny.load(llama), tiny.branching_sequences()
    assert not is_fused(model) and "the fused ones differ" in capsys.readouterr().err
    expected = results_and_gradients(tiny.load(llama, forward="plain"), sequences)
    assert_close(results_and_gradients(model, sequences), expected, atol=1e-5, rtol=1e-4)


def test_the_last_feed_forward_block_sees_only_the_tokens_that_are_read(llama):
    model, seen = tiny.load(llama), []
    for layer in model.network.base_model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    model.run([TokenSequence.from_parts(range(3, 13), answer) for answer in ([20, 21], [22, 23, 24])], Outputs())
    assert seen == [10 + 1 + 2, 1 + 1 + 2]


def test_the_last_score_alone_has_the_plain_paths_value_and_gradients(llama):
    found = []
    for forward, alone in (("auto", True), ("plain", True), ("plain", False)):
        torch.manual_seed(0)
        model = tiny.load(llama, method="reward", forward=forward)
        results = model.run(tiny.branching_sequences(), Outputs(logprobs=False, scores=True, last_score_only=alone))
        assert all((len(result.scores) == 1) == alone for result in results)
        ends = torch.stack([result.scores[-1] for result in results])
        (ends * torch.arange(len(ends))).sum().backward()
        found.append((ends.detach(), tiny.gradients(model.network)))
    assert_close(found[:2], [found[2]] * 2, atol=1e-5, rtol=1e-4)


@pytest.fixture
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(library, "_library", lambda: None)
    monkeypatch.setattr(weights, "can_pack", lambda _: False)
    monkeypatch.setattr(fusion, "_failed", set())
    torch._dynamo.reset()
    yield lambda: monkeypatch.setattr(fusion, "_DEVICES", ("cpu",))
    torch._dynamo.reset()


def compile_with(backend, monkeypatch):
    monkeypatch.setattr(fusion, "_compiled", cache(lambda f: torch.compile(f, fullgraph=True, backend=backend)))


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs g++")
def test_compiled_halves_and_tiles_give_the_plain_values_and_gradients(model_of, as_on_cuda, capsys):
    sequences, model = tiny.branching_sequences(), tiny.load(model_of("qwen3"))
    expected = results_and_gradients(tiny.load(model_of("qwen3"), forward="plain"), sequences)
    as_on_cuda()
    assert_close(results_and_gradients(model, sequences), expected, atol=1e-5, rtol=1e-4)
    assert "uncompiled" not in capsys.readouterr().err


@pytest.mark.parametrize("keys", [{}, {"lora": {"rank": 2, "alpha": 8, "targets": "all-linear"}, "recompute": True}])
def test_layers_lengths_and_rollouts_share_their_compilations(tmp_path, as_on_cuda, monkeypatch, capsys, keys):
    model = tiny.load(tiny.make_model(tmp_path, "qwen3", num_hidden_layers=5), dtype=torch.bfloat16, **keys)
    model.backend, counter = PORTABLE, CompileCounterWithBackend("aot_eager")
    monkeypatch.setitem(output_layer.TILES, "cpu", (4096, 130))
    expected = results_and_gradients(model, tiny.branching_sequences())
    compile_with(counter, monkeypatch)
    as_on_cuda()

    assert_close(results_and_gradients(model, tiny.branching_sequences()), expected, atol=2e-3, rtol=0.02)
    training = counter.frame_count
    first = write(model, max_new_tokens=3)
    both = counter.frame_count
    assert 4 <= training <= 7 and training < both <= training + 4  # not one per layer
    for scale in (2, 5):
        results_and_gradients(model, tiny.branching_sequences(scale=scale))
        write(model, max_new_tokens=3, group_size=scale)
    assert ids_of(write(model, max_new_tokens=3)) == ids_of(first)
    assert counter.frame_count == both and "uncompiled" not in capsys.readouterr().err


@pytest.mark.parametrize(("broken", "functions"), [("fw_compiler", 4), ("bw_compiler", 2)])
def test_what_does_not_compile_runs_as_written_and_says_so_once(
    llama, as_on_cuda, monkeypatch, capsys, broken, functions
):
    model, sequences = tiny.load(llama), tiny.branching_sequences()
    expected = results_and_gradients(model, sequences)
    compile_with(aot_autograd(**{"fw_compiler": nop, "bw_compiler": nop, broken: lambda *_: 1 / 0}), monkeypatch)
    as_on_cuda()
    assert_close(results_and_gradients(model, sequences), expected, atol=1e-6, rtol=1e-5)
    assert capsys.readouterr().err.count("uncompiled") == functions


def test_a_variant_that_fails_late_leaves_the_earlier_ones_to_be_recomputed(llama, as_on_cuda, monkeypatch, capsys):
    model, sequences = tiny.load(llama, recompute=True), tiny.branching_sequences()
    expected = results_and_gradients(model, sequences)
    compile_with(lambda *graph: aot_eager(*graph) if torch.is_grad_enabled() else 1 / 0, monkeypatch)
    as_on_cuda()
    real = model.hidden_states

    def then_without_gradients(*arguments):
        states = real(*arguments)
        with torch.no_grad():
            real(*arguments)
        return states

    monkeypatch.setattr(model, "hidden_states", then_without_gradients)
    assert_close(results_and_gradients(model, sequences), expected, atol=1e-6, rtol=1e-5)
    assert "_after_attention uncompiled" in capsys.readouterr().err


def test_nothing_is_compiled_when_pytorch_is_told_not_to(llama, as_on_cuda, monkeypatch, capsys):
    model, sequences = tiny.load(llama), tiny.branching_sequences()
    expected = results_and_gradients(model, sequences)
    as_on_cuda()
    with torch._dynamo.config.patch(disable=True):  # as TORCH_COMPILE_DISABLE=1 does
        assert_close(results_and_gradients(model, sequences), expected, atol=0, rtol=0)
    assert "uncompiled" not in capsys.readouterr().err


def test_compiled_calls_leave_nothing_behind(as_on_cuda, monkeypatch):
    compile_with("eager", monkeypatch)
    as_on_cuda()
    double, sizes = fusion.fused(lambda rows: 2 * rows), []
    for _ in range(3):
        double(torch.ones(4))
        sizes.append(len(contextvars.copy_context()))
    assert sizes[1] == sizes[2]
