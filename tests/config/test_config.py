import gzip
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from burnish import InputError
from burnish.config.fields import Section
from burnish.config.loading import known_keys, load_config, parse_overrides
from burnish.config.online import PRESETS
from burnish.config.schema import Config
from burnish.config.text import read_text
from burnish.data.layouts import PROMPT_COLUMNS

REFERENCE = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "key_reference.py"))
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


def saved(*overrides):
    return load_config(BASE, overrides).as_dict()


@pytest.mark.parametrize("key", ["lora", "bspo"])
def test_an_empty_section_is_switched_on_over_a_saved_config(key):
    assert getattr(load_config(saved("method=ppo"), [f"{key}={{}}"]), key)
    assert load_config(saved("lora.rank=4"), ["lora={}"]).lora.rank == 4


@pytest.mark.parametrize("old", ["null", *PRESETS])
def test_a_preset_over_a_saved_config_is_that_preset(old):
    for new in ["null", *PRESETS]:
        assert load_config(saved(f"rl.preset={old}"), [f"rl.preset={new}"]).as_dict() == saved(f"rl.preset={new}")


def test_a_variant_or_method_over_a_saved_config_brings_its_defaults():
    plain, simpo = saved("method=dpo"), saved("method=dpo", "dpo.variant=simpo")
    assert load_config(plain, ["dpo.variant=simpo"]).as_dict() == simpo
    assert load_config(simpo, ["dpo.variant=dpo"]).as_dict() == plain
    assert load_config(saved("output=run"), ["method=ppo"]).as_dict() == saved("output=run", "method=ppo")


def test_a_preset_keeps_what_the_user_chose():
    assert load_config(saved("rl.clip_high=0.5"), ["rl.preset=dapo"]).rl.clip_high == 0.5
    assert load_config(saved("rl.preset=dapo", "rl.refill=0"), ["rl.preset=dapo"]).rl.refill == 0
    assert load_config({**BASE, "rl.refill": 0}, ["rl.preset=dapo"]).rl.refill == 0


@pytest.mark.parametrize("method", ["grpo", "ppo"])
@pytest.mark.parametrize(
    "setting", ["kl=0.3", "rollout.stop=x", "optim.lr=1", "optim={clip: 3}", "output=x", "columns.prompt=q", "lora={}"]
)
def test_null_restores_the_default(method, setting):
    config = load_config(BASE, [f"method={method}"])
    changed = {**BASE, "method": method, **parse_overrides([setting])}
    assert load_config(changed, [setting.partition("=")[0] + "=null"]).as_dict() == config.as_dict()


def test_dots_in_names_are_kept():
    base = {**BASE, "cluster": {"address": "auto", "trainer_resources": {"node:a.b": 1, "gone": 1}}}
    overrides = ["cluster.trainer_resources.node:c.d=2", "cluster.trainer_resources.gone=null"]
    config = load_config(base, [*overrides, "template_kwargs={files: {a.txt: 1}}", "template_kwargs.x.y=2"])
    assert config.cluster.trainer_resources == {"node:a.b": 1, "node:c.d": 2}
    assert config.template_kwargs == {"files": {"a.txt": 1}, "x": {"y": 2}}
    assert load_config(config.as_dict()).as_dict() == config.as_dict()


@pytest.mark.parametrize(
    ("idle", "cause"),
    [
        ("rollout.cache_tokens=99", "rollout.engine=vllm"),
        ("rollout.temperature_epochs=2", "rollout.temperature_steps=5"),
        ("rl.kl_clip=1", "kl=0"),
        ("rl.scale_eps=0.1", "rl.scale=false"),
        ("rl.scale_eps=0.1", "rl.baseline=none"),
    ],
)
def test_a_setting_without_effect_is_named(idle, cause):
    base = {**BASE, "kl": 0.1, "rollout.final_temperature": 0.5}
    assert load_config(base, [idle]).idle_settings() == load_config(base, [cause]).idle_settings() == []
    (reason,) = load_config(base, [idle, cause]).idle_settings()
    assert reason.startswith(idle.partition("=")[0])


@pytest.mark.parametrize("column", [*PROMPT_COLUMNS, "Question", "text", "chosen", "input_ids", "chosen_input_ids"])
def test_rows_with_a_path_column_are_not_sources(column):
    rows = [{"path": "a.py", column: "Why?"}]
    assert [source.path for source in load_config({**BASE, "data": rows}).data] == [rows]


def test_a_corrupt_gzip_body_is_named():
    Path("rows.jsonl.gz").write_bytes(gzip.compress(b"{}")[:10] + b"\xff" * 20)
    with pytest.raises(InputError, match=r"Cannot read rows\.jsonl\.gz"):
        read_text(Path("rows.jsonl.gz"))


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
        ("model=null", "'model' is missing"),
        ("batchsize=null", "Unknown key 'batchsize'"),
        ("data=[{path: a.csv, wieght: 1}]", "Did you mean 'data.weight'?"),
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


def test_the_reference_has_every_key_and_is_current():
    page = REFERENCE["page"]()
    assert REFERENCE["PAGE"].read_text() == page, "run scripts/key-tables"
    shared = ("eval_data.", "ptx.data.", "safety.cost.", "critic.optim.")
    keys = [key for key in known_keys(Config) if not key.startswith(shared)]
    assert sorted(re.findall(r"^\| `(.*?)`", page, re.MULTILINE)) == sorted(keys)
    assert "| `lora.dropout` | number ≥ 0 and < 1 | `0.0` | On the adapter's input" in page


class Unexplained(Section):
    size: int = 1


def test_a_key_without_a_meaning_stops_the_reference():
    with pytest.raises(ValueError, match="docstring under size"):
        REFERENCE["meanings"](Unexplained)


def test_a_new_output_folder_may_be_under_the_home_folder():
    assert load_config(BASE, ["output=~/not/yet"]).output == str(Path.home() / "not" / "yet")


def test_settings_of_a_loss_that_is_replaced_are_refused():
    with pytest.raises(InputError, match="objective replaces"):
        load_config(BASE, ["objective=mine.py:loss", "rl.clip=0.1"])


def test_a_preset_with_the_wrong_method_over_a_saved_config_is_refused():
    with pytest.raises(InputError, match="preset"):
        load_config(saved("output=run"), ["method=ppo", "rl.preset=reinforce++"])
