"""The built-in tools. Their docstrings are what the model reads, so they are short."""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from burnish.config.sandbox import Sandbox
from burnish.errors import InputError, suggest
from burnish.sandbox.base import Outcome, Runner
from burnish.sandbox.calculator import calculator
from burnish.threads import start_thread

BUILTIN_TOOLS = ("calculator", "python")
# As in a notebook, a last line that is an expression shows its value.
_ECHOING = """\
def _run(code):
    import ast, linecache, sys, traceback
    linecache.cache["<code>"] = len(code), None, code.splitlines(True), "<code>"
    try:
        body = ast.parse(code, "<code>").body
        echoed = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), "<code>", "exec"), globals())
        if echoed:
            exec(compile(ast.Interactive(echoed), "<code>", "single"), globals())
    except Exception as error:
        frames = None if isinstance(error, SyntaxError) else error.__traceback__.tb_next
        traceback.print_exception(type(error), error, frames, limit=-3)
        sys.exit(1)
    finally:
        sys.stdout.flush()
import sys
sys.stdout.reconfigure(line_buffering=True)
_run({code!r})
"""


def builtin_tool(name: str, settings: Sandbox) -> Callable[..., Any]:
    """`python` is async, and raises SandboxError where the sandbox failed rather than the program."""
    if name not in BUILTIN_TOOLS:
        raise InputError(f"tools: '{name}' is unknown. {suggest(name, [*BUILTIN_TOOLS, 'file.py:function'])}")
    if name == "calculator":
        return calculator
    from burnish.sandbox.runners import open_runner

    runner = open_runner(settings, "The tool python")

    async def python(code: str) -> str:
        """Runs a Python program, and returns what it prints. Nothing is kept between calls.

        Args:
            code: The program.
        """
        return _described(await _run(runner, _ECHOING.format(code=str(code))), settings)

    return python


async def _run(runner: Runner, program: str) -> Outcome:
    cancelled = threading.Event()
    # The loop's own few threads would all be taken by waiting.
    _, outcome = start_thread(lambda: runner.run(program, cancelled=cancelled))
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        cancelled.set()
        if runner.is_local:  # the program is gone before the caller goes on
            await asyncio.gather(asyncio.wrap_future(outcome), return_exceptions=True)
        raise


def _described(outcome: Outcome, settings: Sandbox) -> str:
    limits = {
        "time": f"ran for over {settings.timeout:g} s",
        "memory": f"used over {settings.memory_mb} MiB of memory",
        "processes": f"started over {settings.processes} processes and threads",
        "output": f"printed over {settings.output_kb} KiB",
    }
    lines = [outcome.stdout.rstrip(), outcome.stderr.rstrip()]
    if outcome.limit:
        lines.append(f"Stopped: the program {limits[outcome.limit]}.")
    elif outcome.exit_code and not outcome.stderr:
        lines.append(f"The program exited with code {outcome.exit_code}.")
    return "\n".join(filter(None, lines)) or "The program printed nothing."
