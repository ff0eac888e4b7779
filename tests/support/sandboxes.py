"""Sandboxes for tests: bubblewrap where it runs, and a server on loopback that speaks SandboxFusion's protocol."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest

from support.servers import scripted


def _bubblewrap_runs():
    """Asked of bubblewrap itself, so that a fault of ours fails the tests and does not skip them."""
    command = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--size", "4096", "--tmpfs", "/tmp"]
    return bool(shutil.which("bwrap")) and subprocess.run([*command, "true"], capture_output=True).returncode == 0


needs_bubblewrap = pytest.mark.skipif(not _bubblewrap_runs(), reason="needs bubblewrap, and namespaces")


def run_code(request):
    assert request["language"] == "python" and request["memory_limit_MB"] > 0
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/main.py", "w") as file:  # noqa: PTH123
        print(request["code"], file=file, flush=True)
        options = {"input": request["stdin"], "timeout": request["run_timeout"], "cwd": folder}
        try:
            done = subprocess.run([sys.executable, "-S", file.name], capture_output=True, text=True, **options)
        except subprocess.TimeoutExpired:
            return 200, {"status": "Failed", "message": "", "run_result": {"status": "TimeLimitExceeded"}}
    result = {"status": "Finished", "return_code": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
    return 200, {"status": "Failed" if done.returncode else "Success", "message": "", "run_result": result}


def sandbox_server():
    """It isolates nothing, so give it only harmless programs."""
    return scripted(run_code)


def running_with(word):
    """The processes that have this word among their arguments."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (word in process.cmdline())
    return found
