"""Today's families on the tree, each against the model as Transformers alone runs it."""

import pytest

from support import family_checks as checks
from support.families import FAMILIES, HYBRIDS, VARIANTS, make_family
from support.family_table import MANUAL, family_row
from support.marks import OLD_TRANSFORMERS


@pytest.fixture(scope="module", params=[*FAMILIES, *VARIANTS])
def family(request, tmp_path_factory):
    folder = make_family(tmp_path_factory.mktemp("model"), request.param)
    return request.param, folder, *checks.load_with_path(folder)


def test_loss_and_gradients_are_the_models_own(family):
    _, folder, model, _ = family
    assert model.backend
    checks.assert_own_loss_and_gradients(model, folder)


def test_shared_prefixes_are_computed_once(family):
    _, _, model, _ = family
    if model.rotary:
        pytest.skip("test_rotary.py counts what sequences of different lengths share")
    checks.assert_prefixes_are_computed_once(model)


def test_the_sampler_gives_the_models_own_logprobs_over_several_turns(family):
    _, folder, model, _ = family
    gap, prefilled = checks.logprob_gap(model, folder)
    assert gap < 1e-3
    assert prefilled <= 3 or model.rotary  # the last sampled token, and two new ones


def test_the_export_loads_as_the_same_class(family, tmp_path):
    _, folder, model, _ = family
    checks.assert_export_is_the_same_model(model, folder, tmp_path / "export")


def test_check_and_the_manual_name_the_path_that_it_takes(family):
    name, _, model, path = family
    checks.assert_foretold(model, path)
    if OLD_TRANSFORMERS and name in HYBRIDS:
        pytest.skip("the manual's row is for the fast tiers, and this Transformers has only the general tier")
    if OLD_TRANSFORMERS and name in ("deepseek_v3", "llama4"):
        pytest.skip("the manual's row names experts, whose routers this Transformers does not declare")
    assert family_row(name, model, path) in MANUAL.read_text().splitlines(), "run scripts/family_tables.py"
