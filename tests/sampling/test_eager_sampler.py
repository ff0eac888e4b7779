"""The eager fallback's sampler, on models whose `generate` cannot be trusted."""

import pytest

from support import family_checks as checks
from support.every_family import small_config
from support.families import make_family, save_random

NOTE = "Sampling without a KV cache, which is much slower, because its generate"


@pytest.mark.parametrize(
    ("kind", "problem"), [("roberta", "differs"), ("cpmant", "differs"), ("mambas", "raised"), ("bloom", None)]
)
def test_it_samples_from_the_models_forward_and_says_if_that_costs_the_cache(tmp_path, capsys, kind, problem):
    if kind == "mambas":  # Transformers' cache wants an attention layer here
        folder = make_family(tmp_path, "granitemoehybrid", layer_types=["linear_attention"] * 3)
    else:
        folder = save_random(tmp_path, small_config(kind))
    model, _ = checks.load_with_path(folder)
    assert not model.backend and checks.logprob_gap(model, folder)[0] < 1e-3
    notes = [line.split()[len(NOTE.split())] for line in capsys.readouterr().err.splitlines() if NOTE in line]
    assert notes == [problem] * bool(problem)
