"""What users wrote and stored keeps working. Add to tests/formats; never change or remove what is there."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from pytest import approx

import burnish
from burnish.config.schema import FORMAT

FORMATS = Path(__file__).with_name("formats")
VERSIONS = sorted(int(path.name) for path in FORMATS.iterdir() if path.name.isdecimal())


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_run_opens_and_resumes_in_the_middle_of_a_round(version, tmp_path, cli):
    shutil.copytree(FORMATS / str(version), tmp_path, dirs_exist_ok=True)
    assert [cli(*words).code for words in (["export", "run", "out"], ["report", "run"], ["timeline", "run"])] == [
        0,
        0,
        0,
    ]
    outcome = burnish.train("run/config.yaml", steps=5)
    for ours, stored in zip(outcome.metrics, tiny.untimed(tiny.read_jsonl(Path("unbroken.jsonl"))), strict=True):
        assert {name: ours[name] for name in stored} == approx(stored, abs=1e-4)


def test_a_newer_format_is_refused(tmp_path, cli):
    shutil.copytree(FORMATS / str(VERSIONS[-1]), tmp_path, dirs_exist_ok=True)
    manifest = Path("run/checkpoints/step-3/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": FORMAT + 1}))
    done = cli("train", "run/config.yaml", "steps=5")
    assert done.code == 2 and "Upgrade Burnish" in done.err
