"""The C kernels under clang, and on an emulated aarch64. Other tests hold the system compiler's build to the model."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import burnish

from support.marks import needs_gcc

ROOT = Path(burnish.__file__).parent
SIZES = {"DIM": 24, "SHARED": 5, "KEY_DIM": 16, "VALUE_DIM": 16, "LONGEST": 64}
FLAGS = ["-O3", "-fopenmp", "-fno-strict-aliasing", f"-I{ROOT}/model/kernels", f"-I{ROOT}/sampling"]
FLAGS += [f"-D{name}={size}" for name, size in SIZES.items()]
TARGETS = {"clang": (["clang"], []), "aarch64": (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64"])}

pytestmark = needs_gcc


def states(compiler, emulator, program):
    subprocess.run([*compiler, *FLAGS, Path(__file__).with_name("decode_sample.c"), "-o", program, "-lm"], check=True)
    return np.array(subprocess.run([*emulator, program], check=True, capture_output=True).stdout.split(), float)


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_builds_and_decoding_gives_the_same_states(tmp_path, target):
    compiler, emulator = TARGETS[target]
    if not all(map(shutil.which, [compiler[0], *emulator])):
        pytest.skip(f"needs {' and '.join([compiler[0], *emulator])}")
    subprocess.run([compiler[0], *FLAGS, "-fsyntax-only", "-Werror=implicit", *ROOT.rglob("*.c")], check=True)
    expected = states(["gcc"], [], tmp_path / "native")
    assert len(expected) == 15 * 2 * 5 * 24 and expected.std() > 1
    np.testing.assert_allclose(states(compiler, emulator, tmp_path / target), expected, atol=1e-4 * expected.std())
