"""How a run in format 1 knows its data when today's reader finds other rows in the files."""

import json
import os
from pathlib import Path

import pytest

from burnish.config.loading import load_config
from burnish.data.format1 import Reading
from burnish.store.checkpoints import Checkpoint
from burnish.training.stored_data import StoredData


@pytest.mark.parametrize(
    ("stored_path", "edited", "is_known"),
    [("d.jsonl", False, True), ("d.jsonl", True, False), ("e.jsonl", False, False)],
)
def test_an_unchanged_file_is_known_although_the_stored_config_lacks_newer_keys(stored_path, edited, is_known):
    checkpoint = Path("run/checkpoints/step-1")
    checkpoint.mkdir(parents=True)
    (checkpoint / "manifest.json").write_text(json.dumps({"format": 1, "files": {}}))
    keys = {"method": "sft", "model": "model", "output": "run"}
    Path("run/config.yaml").write_text(json.dumps(keys | {"format": 1, "data": [{"path": stored_path}]}))
    Path("d.jsonl").write_text('{"text": "a"}')
    written = (checkpoint / "manifest.json").stat().st_mtime + (10 if edited else -10)
    os.utime("d.jsonl", (written, written))

    stored = StoredData(load_config(keys | {"data": "d.jsonl"}), [], lambda: Reading("", [], 0), training=True)
    assert stored.upgrade(Checkpoint(checkpoint), is_recognised=False) == is_known
