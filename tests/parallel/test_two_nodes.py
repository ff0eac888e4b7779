"""A Ray cluster of two nodes, in network namespaces: `scripts/test -m nodes`, as root and with iproute2."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import burnish

from support.layouts import assert_same_curve

ADDRESSES = {"trainers": "10.213.0.1", "producers": "10.213.0.2"}


def ip(*words):
    subprocess.run(["ip", *words], check=True)


def end(space):
    for pid in subprocess.run(["ip", "netns", "pids", space], capture_output=True, text=True).stdout.split():
        subprocess.run(["kill", "-9", pid], capture_output=True)
    ip("netns", "delete", space)


@pytest.fixture
def nodes(tmp_path_factory):
    spaces = {role: f"burnish-{role}-{os.getpid()}" for role in ADDRESSES}
    settings = {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(tmp_path_factory.mktemp("r").parent)}
    with ExitStack() as stack:
        for space in spaces.values():
            ip("netns", "add", space)
            stack.callback(end, space)
        ip(
            "link",
            "add",
            "wire",
            "netns",
            spaces["trainers"],
            "type",
            "veth",
            "peer",
            "wire",
            "netns",
            spaces["producers"],
        )
        for role, space in spaces.items():
            ip("-n", space, "address", "add", f"{ADDRESSES[role]}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", space, "link", "set", device, "up")
            ip("-n", space, "route", "add", "default", "dev", "wire")  # Ray asks the routing table for its address
        for role, space in spaces.items():
            join = (
                ["--head", "--include-dashboard=false"]
                if role == "trainers"
                else [f"--address={ADDRESSES['trainers']}:6379"]
            )
            own = [f"--node-ip-address={ADDRESSES[role]}", "--num-cpus=2", f"--resources={json.dumps({role: 2})}"]
            subprocess.run(
                ["ip", "netns", "exec", space, Path(sys.executable).with_name("ray"), "start", *join, *own], check=True
            )
        yield lambda *command: subprocess.run(
            ["ip", "netns", "exec", spaces["trainers"], *command], env=settings, timeout=600
        )


@pytest.mark.nodes
def test_producers_on_one_node_feed_two_trainer_ranks_on_another(nodes, grpo):
    Path("where.py").write_text(
        "import os, ray\n"
        "def reward(completion_ids, **_):\n"
        f"    assert not ray.is_initialized() or ray.util.get_node_ip_address() == '{ADDRESSES['producers']}'\n"
        "    return [sum(ids) % 97 / 97 for ids in completion_ids]\n"
    )
    keys = grpo | {"reward": "where.py:reward", "optim.eps": 1e-5}
    cluster = {
        "address": f"{ADDRESSES['trainers']}:6379",
        "trainer_resources": {"trainers": 1},
        "producer_resources": {"producers": 1},
    }
    Path("job.yaml").write_text(
        yaml.safe_dump(keys | {"cluster": cluster, "rollout.workers": 2, "parallel": {"data": 2, "shard": "full"}})
    )
    assert nodes(sys.executable, "-m", "burnish", "train", "job.yaml").returncode == 0
    actors = {event["args"].get("actor") for event in json.loads(Path("run/trace.json").read_text())}
    assert actors >= {"trainer 0", "trainer 1", "rollout worker 0", "rollout worker 1"}
    assert_same_curve(burnish.train(keys), burnish.train(keys, output="alone"))
