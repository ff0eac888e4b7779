import re
from pathlib import Path

import burnish

LAYERS = [
    "cli",
    "compat",
    "recipes",
    "training",
    "rollout",
    "rewards",
    "parallel",
    "model",
    "objectives",
    "data",
    "store",
    "observe",
    "config",
]


def test_imports_point_down():
    root = Path(burnish.__file__).parent
    assert {path.parent.name for path in root.glob("*/__init__.py")} == set(LAYERS)
    for index, layer in enumerate(LAYERS):
        for path in (root / layer).rglob("*.py"):
            assert not set(re.findall(r"(?:from|import) burnish\.(\w+)", path.read_text())) & set(LAYERS[:index]), path
