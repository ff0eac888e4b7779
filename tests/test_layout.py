"""Which module may import which. Imports inside functions and those for type checking count too."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import burnish

LAYERS = [
    *("cli", "compat", "training", "reporting", "algorithms", "rollout", "endpoint", "rewards", "sandbox", "sampling"),
    *("engine", "parallel", "model", "objectives", "data", "store", "observe", "config"),
]
ROOT = Path(burnish.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


@cache
def imported_names(module):
    """In full, as `burnish.config.schema.Config`."""
    path, names = FILES[module], set()
    package = ".".join(path.relative_to(ROOT.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{source}.{alias.name}" for alias in node.names}
    return {name for name in names if name.partition(".")[0] == "burnish"}


def imported_modules(module):
    return {name if name in FILES else name.rpartition(".")[0] for name in imported_names(module)}


def layer_of(module):
    """None for the modules beside the packages, such as `errors`."""
    return next((layer for layer in LAYERS if f"{module}.".startswith(f"burnish.{layer}.")), None)


def test_imports_point_down():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(LAYERS)
    imports = [(user, used) for user in FILES for used in imported_modules(user) if layer_of(user) and layer_of(used)]
    assert ("burnish.training.trainer", "burnish.engine.step") in imports
    assert [(user, used) for user, used in imports if LAYERS.index(layer_of(used)) < LAYERS.index(layer_of(user))] == []


def test_there_is_no_import_cycle():
    TopologicalSorter({module: imported_modules(module) for module in FILES}).prepare()  # raises, and names the cycle


def test_the_layers_below_the_algorithms_never_get_the_whole_config():
    below = set(LAYERS[LAYERS.index("algorithms") + 1 :]) - {"store", "config"}
    whole = {"burnish.config.schema.Config", "burnish.config.schema"}
    users = {module for module in FILES if imported_names(module) & whole}
    assert "burnish.training.job" in users
    assert [module for module in users if layer_of(module) in below] == []
