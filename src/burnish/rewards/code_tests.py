"""A row's tests, in the forms that datasets of programming problems have."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from warnings import catch_warnings

from burnish.data.cells import parse_cell
from burnish.data.errors import RowError

COLUMNS = ("tests", "test_cases", "test_list", "test")  # the last two are MBPP's and HumanEval's
_FORMS = "Give assertions, or a list of objects with 'input' and 'output'"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CALLS = """\
import json, solution
owner = solution.Solution() if hasattr(solution, "Solution") else solution
for arguments, accepted in json.loads({cases!r}):
    assert json.loads(json.dumps(getattr(owner, {name!r})(*arguments), default=list)) in accepted
"""


class BadTests(ValueError):
    pass


@dataclass(frozen=True)
class Assertions:
    source: str
    imports: list[str]  # which must exist, whatever the program does
    entry_point: str | None


@dataclass(frozen=True)
class Tests:
    assertions: list[Assertions] = field(default_factory=list)
    cases: list[tuple[str, str]] = field(default_factory=list)  # what the program reads, and what it must print


def read_tests(columns: Mapping[str, Any]) -> Tests:
    """All that the row has. `test_list` and `test` count only without the first two columns."""
    tests = Tests()
    for name in COLUMNS:
        if name in COLUMNS[2:] and (tests.assertions or tests.cases):
            break
        try:
            if value := parse_cell(columns.get(name)):
                _add(tests, value, columns)
        except (BadTests, RowError) as error:
            raise BadTests(f"in '{name}', {error}") from None
    if not tests.assertions and not tests.cases:
        raise BadTests(
            "there are no tests. Put assertions in the column 'tests', or inputs and outputs in 'test_cases'"
        )
    return tests


def _add(tests: Tests, value: Any, columns: Mapping[str, Any]) -> None:
    if isinstance(value, str) or (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        parts = [parse_cell(columns.get("test_imports")), columns.get("test_setup_code"), value]
        source = "\n".join(_text(part) for part in parts if part)
        tests.assertions.append(_assertions(source, str(columns.get("entry_point") or "") or None))
        return
    if isinstance(value, Mapping) and "inputs" in value:
        inputs, outputs, function = value["inputs"], value.get("outputs"), value.get("fn_name")
        if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
            raise BadTests("'inputs' and 'outputs' must be lists of one length")
    else:
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, Mapping) and "input" in item and "output" in item for item in items):
            raise BadTests(f"{value!r:.60} is no test. {_FORMS}")
        inputs, outputs = [item["input"] for item in items], [item["output"] for item in items]
        function = items[0].get("fn_name")
    if function and inputs:
        tests.assertions.append(Assertions(_CALLS.format(name=function, cases=_calls(inputs, outputs)), [], None))
    elif None in outputs:
        raise BadTests("a case has no 'output'")
    else:
        tests.cases.extend(
            (_text("" if given is None else given), _text(wanted))
            for given, wanted in zip(inputs, outputs, strict=True)
        )


def _text(value: Any) -> str:
    """A list holds lines."""
    if isinstance(value, Mapping) or (
        isinstance(value, list) and any(isinstance(line, list | Mapping) for line in value)
    ):
        raise BadTests(f"{value!r:.60} is no text. For the arguments of a function, add its name as 'fn_name'")
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _calls(inputs: list[Any], outputs: list[Any]) -> str:
    """Arguments are a list, or JSON with one on each line. APPS may put every result of a row in a list."""
    is_wrapped = all(isinstance(result, list) and len(result) == 1 for result in outputs)
    cases = []
    try:
        for given, result in zip(inputs, outputs, strict=True):
            if isinstance(given, str):
                given, result = list(map(json.loads, given.splitlines())), json.loads(result)
            cases.append([list(given), [result, *(result if is_wrapped else ())]])
        return json.dumps(cases)
    except (ValueError, TypeError, RecursionError):
        raise BadTests("with 'fn_name', an input is a list of arguments, or JSON with one on each line") from None


def _assertions(source: str, entry_point: str | None) -> Assertions:
    try:
        with catch_warnings(action="ignore"):
            tree = _WithoutRunners().visit(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadTests(f"the tests are not Python: {error}. {_FORMS}") from None
    functions = {node.name: node for node in tree.body if isinstance(node, _FUNCTIONS)}
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if "check" in functions and "check" not in used:
        if not entry_point:
            raise BadTests("nothing calls check(). Name the function to check in the column 'entry_point'")
        return _assertions(f"{source}\ncheck({entry_point})", entry_point)
    for name, function in _test_functions(tree):
        if name not in used and len(function.args.args) > (function not in tree.body):
            raise BadTests(f"{name} takes arguments, and fixtures and parameters are not supported. Write it without")
    idle = [node for name, node in functions.items() if name not in used and not name.startswith("test")]
    if not any(_can_fail(inner) for node in tree.body if node not in idle for inner in ast.walk(node)):
        raise BadTests(f"no assertion would run, so every program would pass. {_FORMS}")
    return Assertions(ast.unparse(tree), sorted(set(_imports(tree)) - {"solution"}), entry_point)


class _WithoutRunners(ast.NodeTransformer):
    """The tests are found and run anyway. A runner would exit, or look for files."""

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        is_runner = isinstance(node.value, ast.Call) and re.search(r"\b(unittest|pytest)\.main\(", ast.unparse(node))
        return ast.Pass() if is_runner else node


def _test_functions(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef | ast.AsyncFunctionDef]]:
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name.startswith("Test")]
    for node in [*tree.body, *(node for owner in classes for node in owner.body)]:
        if isinstance(node, _FUNCTIONS) and node.name.startswith("test"):
            yield node.name, node


def _can_fail(node: ast.AST) -> bool:
    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    return isinstance(node, ast.Assert | ast.Raise) or "assert" in called or called.endswith("raises")


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
