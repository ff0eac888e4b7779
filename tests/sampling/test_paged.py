"""The Triton kernel for decoding: on a GPU if there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from burnish.model.attention import Scoring

from support.pages import attend_by_hand

paged = pytest.importorskip("burnish.sampling.paged")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_A_GPU = [pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (torch.float32, torch.bfloat16)]


@pytest.fixture(autouse=True)
def _loop_bounds_in_the_interpreter(monkeypatch):
    """Triton 3.6's interpreter calls int() on an array of one element, which NumPy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    if triton.__version__.startswith("3.6."):
        own = interpreter._patch_lang_tensor

        def patch(tensor, scope):
            own(tensor, scope)
            tensor.__index__ = lambda self: int(self.handle.data.item())

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


def addresses_of(keys, values, pages):
    return torch.tensor([keys.data_ptr(), values.data_ptr(), pages.data_ptr(), keys.shape[1]], device=keys.device)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float32)] * (DEVICE == "cpu") + ON_A_GPU)
def test_each_row_attends_to_the_pages_of_its_table(seed, device, dtype, monkeypatch):
    monkeypatch.setattr(paged, "_MOST_SPLITS", [1, 2, 3, 16 if device == "cuda" else 1][seed // 2])
    rng, _ = np.random.default_rng(seed), torch.manual_seed(seed)
    key_heads, shared, prefill = int(rng.integers(1, 3)), [1, 3, 17][seed % 3], seed in (1, 6)
    dim, value_dim = [(16, 16), (8, 8), (24, 40), (128, 128)][seed % 4]
    random, tolerance = partial(torch.randn, dtype=dtype), 1e-5 if dtype == torch.float32 else 2e-2
    window, chunk = [(None, None), (100, None), (None, 40), (9, None), (1, None)][seed % 5]
    sinks = torch.randn(key_heads * shared) if seed in (0, 3) else None
    scoring = Scoring(dim**-0.5, window, 1.5 if seed in (2, 3) else None, chunk, sinks)
    pages = torch.randperm(1400)
    if prefill:  # two runs of new tokens, one of which continues a context
        table = [[0, 0, 0, 0], [0, 1, 1, 0], *([200, at, at, 2] for at in range(148, 152))]
    else:  # a row alone, a group of which the first has ended, and a graph's spare row
        table = [
            [0, 71, 71, 0],
            [200, 0, 150, 1],
            [400, 150, 150, 1],
            [600, 220, 150, 1],
            [900, 155, 150, 1],
            [0, 0, 0, 5],
        ]
        pages[400:550] = pages[600:750] = pages[900:1050] = pages[200:350]
    table, stored = torch.tensor(table), [random(key_heads, 1400, size) for size in (dim, value_dim)]
    query, key, value = (random(n * key_heads, 6, size) for n, size in ((shared, dim), (1, dim), (1, value_dim)))
    if prefill:
        stored[0][:, pages[table[:, 0] + table[:, 1]]], stored[1][:, pages[table[:, 0] + table[:, 1]]] = key, value

    copies = [tensor.to(device, copy=True) for tensor in (*stored, pages)]
    inputs = [tensor.to(device) for tensor in (table, query, key, value)]
    on_device = replace(scoring, sinks=None if sinks is None else sinks.to(device))
    actual = paged.attend(addresses_of(*copies), *inputs, on_device, prefill).cpu()
    expected, live = attend_by_hand(addresses_of(*stored, pages), table, query, key, value, scoring), table[:, 1] > 0
    assert_close(actual[:, live], expected[:, live], atol=tolerance, rtol=1e-4)
    assert (
        actual.isfinite().all() and torch.equal(copies[0].cpu(), stored[0]) and torch.equal(copies[1].cpu(), stored[1])
    )


@pytest.mark.skipif(DEVICE == "cuda", reason="counts loads in Triton's interpreter")
def test_a_group_reads_its_prompt_once_and_in_several_programs(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    keys, values, load, reads = (
        torch.randn(1, 300, 16),
        torch.randn(1, 300, 16),
        InterpreterBuilder.create_masked_load,
        [],
    )

    def counted(builder, pointers, mask, *rest):
        offsets = pointers.data[mask.data].astype(np.int64) - keys.data_ptr()
        pages = offsets[(offsets >= 0) & (offsets < keys.nbytes) & (offsets % 64 == 0)] // 64
        reads.extend((page, builder.grid_idx) for page in pages.tolist())
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted)
    monkeypatch.setattr(paged, "_MOST_SPLITS", 2)
    pages = torch.tensor([[*range(256), 256 + 2 * row, 257 + 2 * row] for row in range(8)])
    table = torch.tensor([[258 * row, 257, 256, 0] for row in range(8)])
    paged.attend(
        addresses_of(keys, values, pages), table, torch.randn(4, 8, 16), *torch.randn(2, 1, 8, 16), Scoring(1.0)
    )
    assert sorted(page for page, _ in reads) == [*range(256), *range(256, 272, 2)]
    assert len({program for page, program in reads if page < 256}) == 2


COMPILES = """
import torch, triton
from triton.backends.compiler import GPUTarget
from burnish.sampling import paged

names = paged._attend_to_parts.arg_names
for gpu, kind, dtype, dim, cap in [(90, "bf16", torch.bfloat16, 128, None), (86, "fp32", torch.float32, 256, 50.0)]:
    constants = paged.constants(7, dim, dim, dtype, cap)
    types = ["*" + kind] + ["*fp32"] * 2 + ["*i64"] * 2 + ["i32"] * 2 + ["fp32"] + ["constexpr"] * len(constants)
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
    source = triton.compiler.ASTSource(paged._attend_to_parts, dict(zip(names, types, strict=True)), constants, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", gpu, 32), paged._LAUNCH)
    print(len(kernel.asm["cubin"]), kernel.metadata.shared)
"""


def test_it_compiles_for_nvidias_gpus_and_fits_their_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILES], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sizes = [list(map(int, line.split())) for line in done.stdout.splitlines()]
    assert len(sizes) == 2 and all(code > 0 and 0 < shared < 99 * 1024 for code, shared in sizes)
