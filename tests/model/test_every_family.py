"""Every causal family in Transformers that builds small is exact, or says that it falls back."""

import pytest

from support.every_family import KINDS
from support.family_table import listed_outcomes, outcome_of

pytestmark = pytest.mark.families


@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_every_check_on_the_path_that_the_manual_gives(kind, tmp_path):
    assert outcome_of(kind, tmp_path) == listed_outcomes().get(kind), "run scripts/family_tables.py"
