"""Episodes as conversations, and their tools on the timeline."""

import html
import json
import re
from pathlib import Path

from pytest import approx

import burnish
from burnish.config.loading import load_config
from burnish.reporting.conversations import groups_of
from burnish.reporting.timeline import Timeline

from support import agents, tiny
from support.browser import needs_browser, rendered

MARKUP = "</script><mark>free</mark><img src=x>"
JOB = {"model": "m", "data": "d"}


def look() -> str:
    """Looks."""
    return MARKUP


@needs_browser
def test_a_browser_shows_an_episode_with_what_was_sampled_marked_and_whole_axes(grpo, monkeypatch, tmp_path):
    replies = agents.call("look", "{}"), "<b>4</b>"
    agents.say(monkeypatch, *replies)
    model = tiny.make_model(tmp_path / "long", max_position_embeddings=2048)
    keys = {"model": model, "tools": [look], "data": [{"prompt": "Hi"}], "steps": 1, "batch_size": 1}
    burnish.train(grpo | keys | {"rollout.group_size": 2, "rollout.max_new_tokens": 99, "optim.lr": 0.0000483})
    shown = rendered(tmp_path / "run/report.html").rpartition("</script>")[2]
    samples = shown.partition("<h2>Samples")[2].partition('class="group"')[2]
    assert list(map(html.unescape, re.findall("<mark>(.*?)</mark>", samples, re.DOTALL))) == list(replies)
    assert re.findall('"turn"><span class="faint">(.*?)<', samples) == ["user", "assistant", "tool look", "assistant"]
    assert "sampled 2 times" in samples
    assert html.escape(MARKUP) in samples and "<img" not in shown and "<b>" not in shown
    assert ">tool look</text>" in re.search(r'aria-label="timeline".*?</svg>', shown)[0]
    [(right_edge, label)] = re.findall(r'aria-label="lr">.*?<text x="(\d+)"[^>]*>(.*?)<', shown)
    assert label == "4.83e-5" and int(right_edge) >= 7 * len(label)


def sample(*messages, **keys):
    return {
        "step": 1,
        "prompt": "Go",
        "completion": "",
        "messages": list(messages),
        "reward": 1,
        "truncated": False,
    } | keys


def test_what_was_not_trained_is_not_marked_and_each_episode_keeps_its_own_opening():
    system, reply = {"role": "system", "content": "Play."}, {"role": "assistant", "content": "a", "sampled": "<think>a"}
    given = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    samples = [
        sample(system, {"role": "user", "content": "Go left"}, given, reply),
        sample(system, {"role": "user", "content": "Go right"}, reply, truncated=True),
        sample(reward=None, error="reset raised"),
    ]
    [group] = groups_of(samples, load_config(JOB, ["rl.truncated=mask"]))
    assert group["prompt"] == [("system", "Play.", False)]
    assert group["episodes"][0]["turns"] == [
        *(("user", "Go left", False), ("assistant", "{'name': 'f'}", False), ("assistant", "<think>a", True))
    ]
    assert [(episode["trained"], episode["remark"]) for episode in group["episodes"]] == [
        *((True, ""), (False, "truncated; not trained"), (False, "reset raised; not trained"))
    ]


def test_a_long_episode_keeps_both_ends_in_little_room():
    messages = [{"role": "assistant", "sampled": f"{turn} {'x' * 9999}"} for turn in range(500)]
    turns = groups_of([sample(*messages)], load_config(JOB))[0]["episodes"][0]["turns"]
    assert turns[0][1].startswith("0 x") and turns[-1][1].startswith("499 x") and len(json.dumps(turns)) < 6000


def test_overlapping_calls_count_once_and_take_nothing_from_the_trainer(tmp_path):
    spans = [("sample", 0, 8, {}), ("train", 8, 10, {})]
    spans += [("tool", start, stop, {"tool": "$\\python$"}) for start, stop in ((0, 4), (1, 2), (3, 7))]
    spans += [("tool", 7, 7.1, {"tool": f"made up {number}"}) for number in range(50)]
    events = [
        {"name": name, "ph": "X", "ts": a * 1e6, "dur": (b - a) * 1e6, "args": args} for name, a, b, args in spans
    ]
    Path("trace.json").write_text(json.dumps(events))
    timeline = Timeline.read(Path("trace.json"))
    assert timeline.shares("trainer 0") == approx({"sample": 0.8, "train": 0.2}) and len(timeline.all_rows) == 8
    summary = timeline.summary(load_config(JOB))
    assert "tool $\\python$: running 70% (calls 3, mean 3 s)" in summary and "Try faster tools" in summary
    timeline.draw(tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").stat().st_size > 1000
