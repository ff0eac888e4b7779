"""Marks for tests that need a tool."""

import shutil
import sys

import pytest

needs_gcc = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
