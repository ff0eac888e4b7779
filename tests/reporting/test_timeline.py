import json
import sys
from pathlib import Path

import pytest
from pytest import approx

import burnish
from burnish.config.loading import load_config
from burnish.reporting.timeline import Timeline


def timeline(**rows):
    events = [
        {"name": name, "ph": "X", "ts": start * 1e6, "dur": (stop - start) * 1e6, "args": {"actor": f"{actor} 0"}}
        for actor, spans in rows.items()
        for name, start, stop in spans
    ]
    Path("trace.json").write_text(json.dumps(events))
    return Timeline.read(Path("trace.json"))


def test_shares_are_true_durations_since_the_last_start_and_count_nested_spans_once():
    earlier = [("train", 0, 50), ("load", 90, 100)]
    found = timeline(
        trainer=[*earlier, ("train", 100, 104), ("sample", 104, 105), ("wait", 105, 107), ("evaluate", 104, 110)]
    )
    assert found.shares("trainer 0") == approx({"train": 0.4, "evaluate": 0.4, "wait": 0.2})
    assert found.busy("trainer 0") == approx(0.8)


@pytest.mark.parametrize(
    ("staleness", "sampling", "training", "advice"),
    [(0, 5, 5, "rollout.max_staleness=1"), (1, 10, 3, "more rollout.workers"), (1, 3, 10, "parallel.data")],
)
def test_the_bottleneck_is_named_with_its_setting(staleness, sampling, training, advice):
    config = load_config({"model": "m", "data": "d", "rollout": {"workers": 1, "max_staleness": staleness}})
    assert advice in timeline(producer=[("sample", 0, sampling)], trainer=[("train", 10 - training, 10)]).bottleneck(
        config
    )


def test_the_command_finds_the_newest_run_of_any_method_and_needs_matplotlib_only_to_draw(offline, cli, monkeypatch):
    assert cli("timeline").code == 2
    burnish.train(offline, method="dpo", output="runs/a")
    done = cli("timeline")
    assert done.out.startswith("trainer 0: busy") and "infer" in done.out
    assert Path("runs/a/timeline.png").is_file()
    assert cli("timeline", "--output", "no/such/folder.png").code == 2
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    without = cli("timeline", "--output", "other.png")
    assert (without.code, without.out) == (0, done.out)
    assert "the extra timeline" in without.err and not Path("other.png").exists()
