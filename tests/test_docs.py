"""The manual's links, commands and settings, against the product."""

import re
import shlex
from pathlib import Path

import pytest

from burnish.config.loading import known_keys, load_config
from burnish.config.schema import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
JOB = {"model": "some/model", "data": "rows.jsonl"}


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_training_command_is_a_valid_config():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    commands = re.findall(r"^burnish train (.*)", text, re.MULTILINE)
    assert len(commands) >= 10
    for command in commands:
        words = shlex.split(command, comments=True)
        base = ROOT / words[0] if words[0].startswith("examples/") else JOB
        assert load_config(base, [word for word in words if "=" in word]).model, command


@pytest.mark.parametrize("tool", ["trl", "verl"])
def test_the_tables_without_a_translator_name_real_settings(tool):
    rows = [line for line in (ROOT / "docs" / f"from-{tool}.md").read_text().splitlines() if line.startswith("|")]
    settings = set(re.findall(r"`([^`]+)`", "".join(rows))) - {"text"}
    assert len(settings) >= 20
    assert {setting.partition("=")[0] for setting in settings} <= set(known_keys(Config))
    for setting in settings:
        if "=" in setting:
            load_config(JOB, [setting], training=False)
