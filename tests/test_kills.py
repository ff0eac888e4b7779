"""Fifty kills at random moments: `scripts/test -m kills`."""

import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from test_resume import assert_same_run


def start(output):
    command = [sys.executable, "-m", "burnish", "train", "job.yaml", f"output={output}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


@pytest.mark.kills
@pytest.mark.parametrize(("kind", "kills"), [("sft", 16), ("ppo", 16), ("sharded", 12), ("asynchronous", 6)])
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(grpo, offline, kind, kills):
    keys = {
        "sft": offline | {"method": "sft"},
        "ppo": grpo | {"method": "ppo", "rollout.passes": 2},
        "sharded": offline | {"method": "dpo", "parallel": {"data": 2, "shard": "full"}},
        "asynchronous": grpo | {"rollout.workers": 1, "rollout.max_staleness": 2},
    }[kind]
    Path("job.yaml").write_text(yaml.safe_dump(keys | {"steps": 6 * kills, "checkpoint": {"every": 2, "keep": 1}}))
    draws = random.Random(kind)
    for _ in range(kills):
        process = start("run")
        steps = (line for line in process.stderr if line.startswith("step "))
        assert all(next(steps, None) for _ in range(draws.randint(1, 3)))
        time.sleep(draws.uniform(0, 0.08))  # about a step and a save
        process.kill()
        process.communicate()
    for output in ("run", "unbroken"):
        process = start(output)
        assert process.communicate() and process.returncode == 0
    assert_same_run("unbroken", "run")
