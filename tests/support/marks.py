"""Marks for tests that need a tool."""

import shutil
import sys
from importlib.metadata import version

import pytest
from packaging.version import Version

OLD_TRANSFORMERS = Version(version("transformers")) < Version("5.27")

needs_gcc = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
