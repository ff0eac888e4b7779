import re
import subprocess
import sys
from pathlib import Path

import pytest

from burnish import InputError
from burnish.config.loading import known_keys, load_config
from burnish.config.schema import Config

BASE = {"model": "some/model", "data": "rows.jsonl"}
FILES = {
    "c.yaml": "model: m\ndata: d.jsonl\noptim:\n  lr: 1e-5\nrollout.top_p: 0.9\n",
    "c.toml": 'model = "m"\ndata = "d.jsonl"\nrollout.top_p = 0.9\n[optim]\nlr = 1e-5\n',
    "c.JSON": '{"model": "m", "data": "d.jsonl", "optim": {"lr": 1e-5}, "rollout.top_p": 0.9}',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_format_gives_the_same_config(name, encoding):
    Path(name).write_text(FILES[name], encoding=encoding, newline="\r\n")
    expected = load_config(None, ["model=m", "data=d.jsonl", "optim.lr=1e-5", "rollout.top_p=0.9", "optim.clip=2"])
    assert load_config(name, ["optim.clip=2"]) == expected
    assert (expected.optim.lr, expected.optim.clip, expected.rollout.top_p) == (1e-5, 2, 0.9)


def test_overrides_keep_text_as_text():
    overrides = [
        "system_prompt=[Note] Answer: x=1 # briefly",
        "rollout.stop=no",
        "output=2024",
        "optim.betas=[0.8,0.9]",
    ]
    config = load_config(BASE, [*overrides, "template_kwargs.enable_thinking=false", "data.columns.prompt=q"])
    assert config.system_prompt == "[Note] Answer: x=1 # briefly"
    assert (config.rollout.stop, Path(config.output).name, config.optim.betas) == (["no"], "2024", (0.8, 0.9))
    assert config.template_kwargs == {"enable_thinking": False}
    assert (config.data[0].path, config.data[0].columns) == ("rows.jsonl", {"prompt": "q"})


def test_steps_on_the_command_line_replace_a_files_epochs():
    config = load_config({**BASE, "epochs": 3}, ["steps=5"])
    assert (config.steps, config.epochs) == (5, None)


def test_a_config_survives_its_own_dump():
    lists = [
        "data=[{path: a.csv, weight: 2}, {path: b.csv, weight: 1}]",
        "reward=[boxed, {source: number, weight: 0.5}]",
    ]
    config = load_config(BASE, lists)
    assert load_config(config.as_dict()).as_dict() == config.as_dict()
    assert config.as_dict()["reward"] == ["boxed", {"source": "number", "weight": 0.5}]


def test_loading_leaves_the_callers_mapping_alone():
    given = {**BASE, "optim": {"clip": 2}}
    load_config(given, ["optim.lr=1"])
    assert given["optim"] == {"clip": 2}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batchsize=2", "Unknown key 'batchsize'. Did you mean 'batch_size'?"),
        ("rollout.temprature=1", "Did you mean 'rollout.temperature'?"),
        ("lr=1e-5", "Did you mean 'optim.lr'?"),
        ("learning_rate=1e-5", "Did you mean 'optim.lr'?"),
        ("optim.schedule=cosin", "Did you mean 'cosine'?"),
        ("steps=many", "steps: should be a valid integer"),
        ("steps=0", "steps: should be greater than 0"),
        ("optim.lr=nan", "optim.lr: should be a finite number"),
        ("optim={lr: true}", "'lr' is not a switch"),
        ("optim=3", "optim is a section"),
        ("optim.betas=[0.9", "optim.betas: cannot read"),
        ("steps", "Write key=value"),
        ("rollout.group_size=1", "set rl.baseline to batch or none"),
        ("rollout.temperature=0", "must be above 0 to train"),
        ("rollout.min_new_tokens=999", "min_new_tokens is above max_new_tokens"),
        ("rollout.max_staleness=2", "needs workers above 0"),
        ("eval.every=5", "need eval_data"),
        ("dpo.beta=0.5", "'dpo' is for method dpo, not grpo"),
        ("lora=true", "lora is a section"),
        ("format=99", "upgrade Burnish"),
    ],
)
def test_bad_settings_are_named(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(BASE, [override])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "model: m\n  data: [", "c.yaml: line 2"),
        ("c.yaml", "steps: 1\nsteps: 2", "'steps' is set twice"),
        ("c.json", '{"steps": 1, "steps": 2}', "'steps' is set twice"),
        ("c.toml", "model = m", "line 1"),
        ("c.yaml", "- a", "top level"),
        ("c.yaml", "", "'model' is missing"),
        ("c.ini", "", "neither a config file"),
    ],
)
def test_bad_files_are_named(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(name)


def test_a_config_error_exits_with_2_without_importing_torch():
    command = [sys.executable, "-X", "importtime", "-m", "burnish", "train", "modle=x"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Did you mean 'model'?" in done.stderr
    assert not re.search(r"\| +(torch|transformers)$|Traceback", done.stderr, re.MULTILINE)


def test_every_key_is_documented():
    docs = "".join(page.read_text() for page in (Path(__file__).parents[1] / "docs").glob("*.md"))
    same = {"eval_data.": "data.", "ptx.data.": "data.", "safety.cost.": "reward.", "critic.optim.": "optim."}
    keys = [re.sub("|".join(same), lambda start: same[start[0]], key) for key in known_keys(Config)]
    assert [key for key in keys if not re.search(rf"`{re.escape(key)}[`.]", docs)] == []


def test_a_new_output_folder_may_be_under_the_home_folder():
    assert load_config(BASE, ["output=~/not/yet"]).output == str(Path.home() / "not" / "yet")


def test_settings_of_a_loss_that_is_replaced_are_refused():
    with pytest.raises(InputError, match="objective replaces"):
        load_config(BASE, ["objective=mine.py:loss", "rl.clip=0.1"])
