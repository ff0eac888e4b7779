"""A page as a real browser builds it."""

import os
import shutil
import subprocess

import pytest

_BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_OFFLINE = ("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync")

needs_browser = pytest.mark.skipif(not _BROWSER, reason="needs Chromium")


def rendered(page):
    options = ["--headless", "--disable-gpu", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND", *_OFFLINE]
    options += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [_BROWSER, *options, f"--user-data-dir={page.parent}/profile", "--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
