"""What a CPU can check of the CUDA path: the block mask, and FlexAttention's compiled forward."""

import shutil

import pytest
import torch
from torch.testing import assert_close

from burnish.data.tree import Tree
from burnish.model import flex_attention
from burnish.model.attention import Scoring
from burnish.model.flex_attention import BLOCK, FlexAttention, block_mask
from burnish.model.patches import probe
from burnish.model.segment_attention import SegmentAttention
from burnish.objectives.terms import Outputs

from support import tiny
from support.dense_attention import visible
from support.token_results import results_and_gradients


def marked(counts, indices):
    listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
    return torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)


@pytest.mark.parametrize("limits", [{}, {"window": 5}, {"window": 400}, {"chunk": 5}, {"chunk": 400}])
def test_the_block_mask_is_exactly_ancestors_within_the_window_or_chunk(limits):
    tree = Tree.build([sequence.ids for sequence in tiny.branching_sequences(scale=37)])
    expected, mask = visible(tree, **limits), block_mask(tree, Scoring(1.0, **limits), torch.device("cpu"))
    partial, whole = marked(mask.kv_num_blocks, mask.kv_indices), marked(mask.full_kv_num_blocks, mask.full_kv_indices)
    index = torch.arange(len(whole) * BLOCK)
    block = (index[:, None] // BLOCK, index // BLOCK)
    actual = whole[block] | (partial[block] & mask.mask_mod(0, 0, index[:, None], index))
    assert torch.equal(actual[: len(tree), : len(tree)], expected)
    assert actual.any(1).all()  # a filler row that saw nothing would give NaN
    assert (partial | whole).float().mean() < 0.4
    assert whole.any() == (5 not in limits.values())


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for a CPU needs g++")
def test_the_compiled_forward_equals_the_plain_path(model_of):
    sequences, model = tiny.branching_sequences(scale=12), tiny.load(model_of("capped"))
    model.backend = FlexAttention
    expected = tiny.load(model_of("capped"), forward="plain").infer(sequences, Outputs(), 10**6)
    for result, plain in zip(model.infer(sequences, Outputs(), 10**6), expected, strict=True):
        assert_close(result.logprobs, plain.logprobs, atol=1e-4, rtol=1e-4)


def test_a_kernel_that_fails_at_load_gives_way_to_the_portable_one(llama, monkeypatch, capsys):
    # FlexAttention really has no backward pass on a CPU.
    monkeypatch.setattr(probe, "_candidates", lambda device: [FlexAttention, SegmentAttention])
    assert tiny.load(llama).backend is SegmentAttention
    assert "Using slower attention" in capsys.readouterr().err


def test_it_does_not_run_uncompiled_which_would_hold_all_scores(llama, monkeypatch, capsys):
    monkeypatch.setattr(probe, "_candidates", lambda device: [FlexAttention, SegmentAttention])
    with torch._dynamo.config.patch(disable=True):
        assert tiny.load(llama).backend is SegmentAttention
    assert "compiler is turned off" in capsys.readouterr().err


def test_a_variant_that_fails_after_the_probe_gives_way_to_the_portable_kernel(llama, monkeypatch, capsys):
    model, sequences, tries = tiny.load(llama, recompute=True), tiny.branching_sequences(), []
    expected, model.backend = results_and_gradients(model, sequences), FlexAttention
    broken = torch.compile(lambda query, *_, **__: query + 1, backend=lambda *_: tries.append(1) or 1 / 0)
    monkeypatch.setattr(flex_attention, "_kernel", lambda: broken)
    monkeypatch.setattr(flex_attention, "_failed", set())
    for _ in range(2):
        assert_close(results_and_gradients(model, sequences), expected, atol=1e-5, rtol=1e-4)
    assert len(tries) == capsys.readouterr().err.count("Using slower attention from now on") == 1
