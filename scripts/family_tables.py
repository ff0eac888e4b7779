"""Writes the tables of docs/models.md from what the tests find. The second takes minutes; --quick leaves it."""

import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.every_family import KINDS
from support.families import FAMILIES, VARIANTS, make_family
from support.family_checks import load_with_path
from support.family_table import MANUAL, family_row, outcome_of


def family_rows() -> list[str]:
    rows = []
    for name in FAMILIES | VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(family_row(name, *load_with_path(make_family(folder, name))))
    return rows


def outcome_rows() -> list[str]:
    kinds = defaultdict(list)
    for kind in KINDS:
        print(kind, file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            kinds[outcome_of(kind, Path(folder))].append(f"`{kind}`")
    order = sorted(kinds, key=lambda outcome: ("tree forward" not in outcome, "eager" not in outcome, outcome))
    return [f"| {outcome} | {', '.join(kinds[outcome])} |" for outcome in order]


def replace_rows(header: str, rows: list[str]) -> None:
    table = re.compile(rf"^({re.escape(header)}.*\n\|---.*\n)(\|.*\n)*", re.MULTILINE)
    MANUAL.write_text(table.sub(lambda found: found[1] + "".join(f"{row}\n" for row in rows), MANUAL.read_text()))


if __name__ == "__main__":
    replace_rows("| Family |", family_rows())
    if "--quick" not in sys.argv:
        replace_rows("| Path | Model types |", outcome_rows())
