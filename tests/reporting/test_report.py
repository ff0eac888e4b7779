"""The report, in a real browser where there is one, and the warnings that it shows."""

import json
import re
from pathlib import Path

import pytest

import burnish
from burnish.config.loading import load_config
from burnish.reporting.advice import WINDOW, Advisor, dropped_rows

from support import tiny
from support.browser import needs_browser, rendered

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"><!-- DATA_GOES_HERE \x1b[2J"


def data_in(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', Path(page).read_text(), re.DOTALL)[1])["runs"]


@pytest.fixture
def runs(grpo, questions):
    keys = grpo | {"data": [{"prompt": HOSTILE}], "eval_data": questions, "eval.limit": 2, "steps": WINDOW}
    return [burnish.train(keys, seed=seed, output=f"run-{seed}").output for seed in (0, 1)]


def test_each_save_writes_the_page_with_users_text_as_data(runs):
    [run] = data_in(runs[0] / "report.html")
    assert [line["step"] for line in run["metrics"]] == list(range(1, WINDOW + 1))
    assert [line["step"] for line in run["evaluations"]] == [0, WINDOW]
    assert (
        run["groups"][0]["prompt"] == [["prompt", HOSTILE, False]]
        and "<img" not in (runs[0] / "report.html").read_text()
    )
    assert "rollout.max_new_tokens" in run["warnings"][0]["text"]


@needs_browser
def test_two_runs_overlay_in_a_browser_and_text_stays_text(runs, cli, tmp_path):
    assert cli("report", *runs).out == "report.html\n"
    page = rendered(tmp_path / "report.html")
    shown = page.rpartition("</script>")[2]
    assert "<title>run-0, run-1</title>" in page and "<img" not in shown and "&lt;img src=x" in shown
    assert re.findall("<h2>(.*?)</h2>", shown) == [
        "Ranking",
        "Warnings",
        "Curves",
        "Evaluation",
        "Timeline",
        "Config",
        "Samples",
    ]
    assert re.search(r'aria-label="reward".*?</svg>', shown)[0].count("<polyline") == 2
    assert re.findall(r"<tr><td>([\w.]+)</td>", shown.partition("<h2>Config")[2].partition("<details")[0]) == [
        "output",
        "seed",
    ]


def test_the_page_of_100000_steps_stays_small_and_keeps_both_ends(offline, cli):
    [line] = burnish.train(offline, method="sft", steps=1).metrics
    tiny.write_jsonl(Path("run/metrics.jsonl"), (line | {"step": step} for step in range(1, 100_001)))
    sample = {"prompt": "p", "completion": "c" * 50, "reward": 1, "truncated": False}
    tiny.write_jsonl(Path("run/samples.jsonl"), (sample | {"step": step} for step in range(1, 100_001)))
    assert cli("report", "run").code == 0
    steps = [line["step"] for line in data_in("run/report.html")[0]["metrics"]]
    assert (steps[0], steps[-1]) == (1, 100_000) and steps == sorted(set(steps))
    assert Path("run/report.html").stat().st_size < 10**6
    assert cli("report", "nowhere").code == 2


HEALTHY = {"flat_groups": 0.2, "truncated": 0.1, "surprise": 1.0, "kl": 0.01, "completion_length": 20, "reward": 0.2}
BY_LENGTH = [{"tokens": n, "reward": n / 9} for n in range(9)]


@pytest.mark.parametrize(
    ("change", "samples", "setting"),
    [
        ({}, BY_LENGTH, None),
        ({"flat_groups": 0.9}, [], "rollout.group_size"),
        ({"truncated": 0.8}, [], "rollout.max_new_tokens"),
        ({"surprise": 0.05}, [], "rl.entropy"),
        ({"kl": 0.9}, [], "Raise kl"),
        ({"logprob_gap": 0.1}, [], "forward=plain"),
        ({"completion_length": 50, "reward": 0.6}, BY_LENGTH, "rl.length_penalty"),
        ({"completion_length": 50, "reward": 0.6}, [{"tokens": n, "reward": n % 2} for n in range(9)], None),
        ({"tool_calls": 2, "tool_errors": 1.5}, [], "tool calls fail"),
        ({"failed": 3}, [], "reward.timeout"),
    ],
)
def test_each_warning_names_its_setting_once(change, samples, setting):
    advisor = Advisor(load_config({"model": "m", "data": "d", "precision": "fp32"}))
    steps = [HEALTHY] * WINDOW + [HEALTHY | change] * 2 * WINDOW
    warnings = [text for step in steps for text in advisor.review(step, samples).values()]
    assert [setting in text for text in warnings] == [True] * bool(setting)


def test_many_dropped_rows_are_a_warning():
    assert dropped_rows(95, {"an empty reply": 5, "a repeated prompt": 50}) == {}
    assert "20% of the rows" in dropped_rows(80, {"a length over max_length=9": 20})["dropped"]


def test_an_output_must_be_a_file_and_keeps_its_name(offline, cli):
    burnish.train(offline, method="sft", steps=1)
    for command in ("report", "timeline"):
        for output in (".", "run", "nowhere/file"):
            done = cli(command, "run", "--output", output)
            assert done.code == 2 and "--output" in done.err
        assert cli(command, "run", "--output", command).code == 0 and Path(command).is_file()
