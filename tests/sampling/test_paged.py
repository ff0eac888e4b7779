"""The Triton kernel for decoding: on a GPU if there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from burnish.model.attention import Scoring
from burnish.sampling.kv_cache import LayerKVCache

paged = pytest.importorskip("burnish.sampling.paged")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_A_GPU = [pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (torch.float32, torch.bfloat16)]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float32)] * (DEVICE == "cpu") + ON_A_GPU)
def test_each_row_attends_to_its_prompt_and_its_answer(seed, device, dtype, monkeypatch):
    monkeypatch.setattr(paged, "_MOST_SPLITS", [1, 2, 3, 16 if device == "cuda" else 1][seed // 2])
    rng, _ = np.random.default_rng(seed), torch.manual_seed(seed)
    key_heads, shared = int(rng.integers(1, 3)), [1, 3, 17][seed % 3]
    dim, value_dim = [(16, 16), (8, 8), (24, 40), (128, 128)][seed % 4]
    scoring = Scoring(dim**-0.5, [None, 1, None, 9, 100][seed % 5], 1.5 if seed in (2, 3) else None)
    # The first is a graph's spare row. Three rows share a prompt, and are not all neighbours.
    own_paths, homes = torch.tensor([0, 1, 0, 2, 0, 0]), torch.tensor([0, 4, 0, 6, 2, 1])
    prompts, slots = torch.tensor([0, 1, 150, 64, 150, 150]), torch.tensor([0, 70, 5, 0, 0, 66])
    paths = torch.stack([torch.randperm(200)[:150] for _ in range(3)])
    random, tolerance = partial(torch.randn, dtype=dtype), 1e-5 if dtype == torch.float32 else 2e-2
    stored = [random(*shape, size) for shape in ((key_heads, 200), (7, key_heads, 80)) for size in (dim, value_dim)]
    query, key, value = (random(n * key_heads, 6, size) for n, size in ((shared, dim), (1, dim), (1, value_dim)))

    layer = LayerKVCache(*(tensor.to(device, copy=True) for tensor in stored), scoring)
    table = torch.stack([slots, prompts + slots, homes, own_paths], 1)
    actual = paged.attend(layer, *(tensor.to(device) for tensor in (paths, table, query, key, value))).cpu()

    for row, (slot, position, home, path) in enumerate(table.tolist()[1:], 1):
        prompt = paths[path, : position - slot]
        stored[2][home, :, slot], stored[3][home, :, slot] = key[:, row], value[:, row]
        keys, values = (
            torch.cat([of_prompts[:, prompt], own[home, :, : slot + 1]], 1)[:, -(scoring.window or 999) :]
            .repeat_interleave(shared, 0)
            .double()
            for of_prompts, own in (stored[::2], stored[1::2])
        )
        scores = query[:, row, None].double() @ keys.mT * scoring.scale
        scores = scoring.cap * (scores / scoring.cap).tanh() if scoring.cap else scores
        assert_close(actual[:, row].double(), (scores.softmax(-1) @ values)[:, 0], atol=tolerance, rtol=1e-4)
    assert torch.equal(layer.keys.cpu(), stored[2]) and torch.equal(layer.values.cpu(), stored[3])


COMPILES = """
import torch, triton
from triton.backends.compiler import GPUTarget
from burnish.sampling import paged

names = paged._attend_to_parts.arg_names
for gpu, kind, dtype, dim, cap in [(90, "bf16", torch.bfloat16, 128, None), (86, "fp32", torch.float32, 256, 50.0)]:
    constants = paged.constants(7, dim, dim, dtype, cap)
    types = ["*" + kind] * 5 + ["*fp32"] * 2 + ["*i64"] * 2 + ["i32"] * 4 + ["fp32"] + ["constexpr"] * len(constants)
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(9)}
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
