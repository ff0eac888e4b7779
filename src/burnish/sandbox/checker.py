"""Runs a row's tests against a program. It is a script for the sandbox, and imports nothing of Burnish.

The program gets a process of its own, forked before the tests are read. So it cannot read them, patch what they use,
or end them early. Plain data crosses between the two processes as a copy, and any other object as a `Proxy`.
"""

import ast
import builtins
import collections
import ctypes
import datetime
import decimal
import fractions
import importlib
import json
import operator
import os
import sys
import types
from collections.abc import Callable, Mapping, Set
from typing import Any, NoReturn

_PR_SET_DUMPABLE = 4
_CONTAINERS: list[Any] = [list, tuple, set, frozenset, collections.deque]
_MAPPINGS: list[Any] = [dict, collections.Counter, collections.OrderedDict, collections.defaultdict]
# For each other type of plain data: how a value becomes text or a list, and how it comes back.
_SCALARS: dict[Any, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: (hex, lambda text: int(text, 16)),
    **{kind: (kind.hex, kind.fromhex) for kind in (bytes, bytearray)},
    **{kind: (str, kind) for kind in (complex, decimal.Decimal, fractions.Fraction)},
    **{kind: (str, kind.fromisoformat) for kind in (datetime.datetime, datetime.date, datetime.time)},
    datetime.timedelta: (lambda span: [span.days, span.seconds, span.microseconds], lambda n: datetime.timedelta(*n)),
    range: (lambda span: [span.start, span.stop, span.step], lambda bounds: range(*bounds)),
    slice: (lambda span: [span.start, span.stop, span.step], lambda bounds: slice(*bounds)),
}
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (*_CONTAINERS, *_MAPPINGS, *_SCALARS, bool, float, str)}
_TYPES |= {
    name: kind for name, kind in vars(builtins).items() if isinstance(kind, type) and issubclass(kind, Exception)
}


def plain_value(value: Any) -> Any:
    """What an object amounts to as plain data, such as a named tuple's tuple. None if nothing."""
    kinds: dict[Any, Any] = {Mapping: dict, Set: set, list: list, tuple: tuple, int: int, float: float}
    for base, kind in kinds.items():
        if isinstance(value, base):
            return kind(value)
    return str.__str__(value) if isinstance(value, str) else None


def call(function: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    """Also returns the arguments, which the function may have changed, and which of them the result is."""
    result = function(*arguments, **keywords)
    if is_async := isinstance(result, types.CoroutineType):
        result = importlib.import_module("asyncio").run(result)
    given = [*arguments, *keywords.values()]
    return [result, given, next((place for place, argument in enumerate(given) if argument is result), None), is_async]


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(builtins, name) for name in ("len", "iter", "next", "reversed", "bool", "int", "float", "str")},
    **{name: getattr(builtins, name) for name in ("repr", "hash", "abs", "round", "getattr", "setattr")},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "contains", "neg", "mul", "pow")},
    "enter": lambda manager: manager.__enter__(),
    "rmul": lambda right, left: left * right,
    "instancecheck": lambda kind, value: isinstance(value, kind),
}
# The other operand of these may be the expected value, so it is sent only if it is a proxy too.
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "truediv", "floordiv", "mod", "matmul", "and", "or")
_SERVED = _OPERATIONS | {name: getattr(operator, f"__{name}__") for name in _COMPARISONS}
_SERVED |= {"call": call, "plain": plain_value, "exit": lambda manager: manager.__exit__(None, None, None)}


class Link:
    """One end of the pipes between the two processes. While it waits for an answer, it serves the other's requests."""

    def __init__(self, reading: int, writing: int, *, has_tests: bool) -> None:
        self._reader, self._writer, self._has_tests = os.fdopen(reading, "rb"), os.fdopen(writing, "wb"), has_tests
        self._lent: dict[int, Any] = {}  # by their id here
        self._borrowed: dict[int, Any] = {}  # by their id there
        self._origins: dict[int, int] = {}  # of the borrowed: from the id here to the id there

    def request(self, operation: str, *operands: Any) -> Any:
        self.send(operation, *operands)
        return self.wait(may_stop=operation == "next")

    def send(self, kind: str, *values: Any) -> None:
        line = json.dumps([kind, *map(self._encode, values)]).encode() + b"\n"
        try:
            self._writer.write(line)
            self._writer.flush()
        except OSError:
            os._exit(1)

    def wait(self, *, may_stop: bool = False) -> Any:
        while True:
            try:
                kind, *encoded = json.loads(self._reader.readline())
                values = list(map(self._decode, encoded))
            except Exception:  # the other process is gone, and no test may catch that
                os._exit(1)
            if kind == "return":
                return values[0]
            if kind == "raise":
                error = values[0].__new__(values[0], *values[1])
                vars(error).update(values[2])
                if isinstance(error, StopIteration) and not may_stop:  # it would end a test's loop early
                    raise RuntimeError(error)
                raise error
            self._serve(kind, values)

    def _serve(self, operation: str, operands: list[Any]) -> None:
        try:
            if self._has_tests and operation in ("getattr", "setattr") and str.startswith(operands[1], "_"):
                raise AttributeError(operands[1])
            self.send("return", _SERVED[operation](*operands))
        except Exception as error:
            public = {name: value for name, value in vars(error).items() if not name.startswith("_")}
            self.send("raise", type(error), error.args, public)

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float, str) or (kind is int and abs(value) < 2**63):
            return value
        if kind in _CONTAINERS:
            return [kind.__name__, list(map(self._encode, value))]
        if kind in _MAPPINGS:
            return [kind.__name__, [[self._encode(key), self._encode(item)] for key, item in value.items()]]
        if kind in _SCALARS:
            return [kind.__name__, _SCALARS[kind][0](value)]
        if kind.__module__ == "numpy" and hasattr(kind, "tolist"):
            data = self._encode(value.tolist())
            return ["ndarray", data, value.dtype.str] if kind.__name__ == "ndarray" else data
        if id(value) in self._origins:
            return ["yours", self._origins[id(value)]]
        if kind is type and _TYPES.get(name := value.__name__) is value:
            return ["type", name]
        if self._has_tests and isinstance(value, types.FrameType | types.CodeType | types.ModuleType):
            raise TypeError("the tests keep their own code")
        self._lent[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):  # `except` needs a real class
            return ["exception", id(value), value.__name__, self._encode(value.__base__)]
        return ["mine", id(value)]

    def _decode(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case ["yours", number]:
                return self._lent[number]
            case ["mine" | "exception" as tag, number, *details]:
                if number not in self._borrowed:
                    made = Proxy(self) if tag == "mine" else type(details[0], (self._decode(details[1]),), {})
                    self._borrowed[number], self._origins[id(made)] = made, number
                return self._borrowed[number]
            case ["type", name]:
                return _TYPES[name]
            case ["ndarray", data, dtype]:
                return importlib.import_module("numpy").array(self._decode(data), dtype)
        kind, content = _TYPES[value[0]], value[1]
        if kind in _MAPPINGS:
            mapping = kind()
            mapping.update({self._decode(key): self._decode(item) for key, item in content})
            return mapping
        return kind(map(self._decode, content)) if kind in _CONTAINERS else _SCALARS[kind][1](content)


class Proxy:
    """An object of the other process."""

    _burnish_link: Link

    def __init__(self, link: Link) -> None:
        vars(self)["_burnish_link"] = link

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        result, changed, place, is_async = self._burnish_link.request("call", self, list(arguments), keywords)
        given = [*arguments, *keywords.values()]
        for argument, now in zip(given, changed, strict=True):
            if type(argument) in (list, set, dict, bytearray, collections.deque) and argument != now:
                argument.clear()
                (argument.update if isinstance(argument, set | dict) else argument.extend)(now)
        result = result if place is None else given[place]
        return importlib.import_module("asyncio").sleep(0, result) if is_async else result

    def __exit__(self, *error: Any) -> None:
        """Never swallows a test's failure."""
        self._burnish_link.request("exit", self)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda proxy, *operands: proxy._burnish_link.request(name, proxy, *operands)


def _compared(name: str) -> Callable[..., Any]:
    def compare(proxy: Proxy, other: Any) -> Any:
        if isinstance(other, Proxy):
            return proxy._burnish_link.request(name, proxy, other)
        plain = proxy._burnish_link.request("plain", proxy)
        return NotImplemented if plain is None or isinstance(plain, Proxy) else _SERVED[name](plain, other)

    return compare


for _name in (*_OPERATIONS, *_COMPARISONS):
    setattr(Proxy, f"__{_name}__", (_forwarded if _name in _OPERATIONS else _compared)(_name))


def host_program(program: str, link: Link) -> NoReturn:
    try:
        link.wait()  # until the tests have been read, and are nowhere else
        module = sys.modules["solution"] = types.ModuleType("solution")
        exec(compile(program, "solution.py", "exec", dont_inherit=True), vars(module))
        link.send("return", [module, [name for name in vars(module) if not name.startswith("_")]])
        link.wait()
    finally:
        os._exit(1)


class Names(dict[str, Any]):
    """The tests' built-in names. One that they do not define is the program's, unless they use it as a module."""

    def __init__(self, solution: Any, tests: ast.Module) -> None:
        super().__init__(vars(builtins))
        used = {getattr(node.value, "id", "") for node in ast.walk(tests) if isinstance(node, ast.Attribute)}
        self._solution, self._modules = solution, used & sys.stdlib_module_names

    def __missing__(self, name: str) -> Any:
        if name in self._modules:
            return importlib.import_module(name)
        try:
            return getattr(self._solution, name)
        except AttributeError:
            raise KeyError(name) from None


def run_tests(tests: ast.Module, link: Link, entry_point: str | None) -> None:
    program, names = link.request("return", None)
    solution = sys.modules["solution"] = types.ModuleType("solution")
    public = [name for name in names if name not in vars(builtins) and name not in sys.stdlib_module_names]
    vars(solution).update(__all__=public, __getattr__=lambda name: getattr(program, name))
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    scope = vars(module)
    scope["__builtins__"] = Names(program, tests)
    if entry_point and entry_point.isidentifier():  # even where it has the name of a built-in
        scope[entry_point] = getattr(program, entry_point)
    exec(compile(tests, "tests.py", "exec", dont_inherit=True), scope)
    for node in tests.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
            if not node.args.args:
                call(scope[node.name], [], {})
        elif isinstance(node, ast.ClassDef):
            run_class(scope[node.name])


def run_class(tests: type) -> None:
    if "unittest" in sys.modules and issubclass(tests, (unittest := sys.modules["unittest"]).TestCase):
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(tests).run(result)
        assert result.wasSuccessful()
    elif tests.__name__.startswith("Test"):
        for name in (name for name in dir(tests) if name.startswith("test")):
            instance = tests()
            if setup := getattr(instance, "setup_method", None):
                setup(*[getattr(instance, name)][: setup.__code__.co_argcount - 1])
            call(getattr(instance, name), [], {})


def check(program: str) -> NoReturn:
    """Reads the tests and a password from stdin. Only this process knows the password, and prints it with a verdict."""
    sys.path[:] = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(".")]  # the program's folder
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # the program cannot open this process's memory
    verdicts, to_program, to_tests, nowhere = os.dup(1), os.pipe(), os.pipe(), os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 1)
    if not os.fork():
        for stream in (0, 2, verdicts, to_program[1], to_tests[0]):
            os.dup2(nowhere, stream)
        host_program(program, Link(to_program[0], to_tests[1], has_tests=False))
    os.close(to_program[0])
    os.close(to_tests[1])
    job = json.load(sys.stdin)
    tests = ast.parse(job["source"])

    def say(verdict: str) -> None:
        os.write(verdicts, f"\n{job['password']} {verdict}\n".encode())

    for name in job["imports"]:
        importlib.import_module(name)
    say("begun")  # whatever fails from here on is the program's doing
    try:
        run_tests(tests, Link(to_tests[0], to_program[1], has_tests=True), job["entry_point"])
        say("passed")
    finally:
        os._exit(0)
