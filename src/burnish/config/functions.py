"""Users' functions, named as `file.py:function`."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from burnish.errors import InputError, suggest, summarize

# Stands in a saved config for an object that was passed from Python.
IN_MEMORY = "python:"


def function_name(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)  # functools.partial
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def refuse_placeholder(spec: str, key: str) -> None:
    if spec.startswith(IN_MEMORY):
        raise InputError(f"{key}: this run was given a Python object. Pass it again through burnish.train({key}=...).")


def load_function(spec: str | Callable[..., Any], key: str) -> Callable[..., Any]:
    if callable(spec):
        return spec
    refuse_placeholder(spec, key)
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"{key}: '{spec}' names no function. Write it as file.py:function.")
    path = Path(file).expanduser().resolve()
    module_name = f"burnish_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    module_spec = importlib.util.spec_from_file_location(module_name, path)
    if not path.is_file() or module_spec is None or module_spec.loader is None:
        raise InputError(f"{key}: there is no file {file}.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(module_spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # the file may import its neighbours
    try:
        module_spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {file} failed with {summarize(error)}") from error
    functions = {label: value for label, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise InputError(f"{key}: {file} has no function '{name}'. {suggest(name, functions) if functions else ''}")
    return functions[name]
