"""What goes wrong around a run gives a clear message, and loses nothing."""

import errno
import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import burnish
from burnish import InputError
from burnish.compat.dialects import read_job
from burnish.config.loading import known_keys, load_config, parse_overrides
from burnish.config.schema import Config
from burnish.data.readers import read_rows
from burnish.observe.terminal import muted
from burnish.rewards.extraction import final_number, last_box, tagged_answer

from support.interruptions import assert_same_run, largest_file


def test_a_full_disk_keeps_the_last_checkpoint(offline, cli):
    keys = offline | {"method": "sft", "checkpoint.keep": 1}
    burnish.train(keys, steps=4, output="unbroken")
    burnish.train(keys, steps=2)
    with largest_file(100_000):
        done = cli("train", keys, "steps=4")
    assert done.code == 1 and "Earlier checkpoints are whole" in done.err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-2"]
    burnish.train(keys, steps=4)
    assert_same_run("unbroken", "run")


def test_a_read_only_folder(offline, cli, monkeypatch):
    def refuse(path, *arguments, mkdir=Path.mkdir, **keywords):
        if path.name == "run":
            raise OSError(errno.EROFS, "Read-only file system")
        mkdir(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "mkdir", refuse)  # permissions do not bind root, whom tests often run as
    done = cli("train", offline, "method=sft")
    assert done.code == 2 and "cannot write to" in done.err and "Read-only" in done.err


def test_an_unreachable_hub_and_a_gated_model(offline, cli, monkeypatch):
    done = cli("train", offline, "method=sft", "model=nobody/nothing")
    assert done.code == 2 and "from the hub" in done.err

    def gated(*_, **__):
        raise OSError("You are trying to access a gated repo.")

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", gated)
    assert "hf auth login" in cli("train", offline, "method=sft", "model=some/gated").err


@pytest.mark.parametrize(
    ("module", "setting", "advice"),
    [
        ("burnish.parallel.cluster", "rollout.workers=1", "pip install ray"),
        ("burnish.sampling.vllm_engine", "rollout.engine=vllm", "pip install vllm"),
        ("burnish.reporting.trackers", "log.trackers=wandb", "pip install wandb"),
    ],
)
def test_a_missing_extra_is_named_before_anything_is_written(grpo, cli, monkeypatch, module, setting, advice):
    monkeypatch.setattr(f"{module}.find_spec", lambda _: None)
    done = cli("train", grpo, setting)
    assert done.code == 2 and advice in done.err and not Path("run").exists()


def noise(seed, pieces, count=400):
    draws = random.Random(seed)
    return ["".join(draws.choices(pieces, k=draws.randrange(8))) for _ in range(count)]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv"])
def test_a_reader_gives_rows_or_an_input_error(suffix):
    pieces = [
        '{"prompt": "a"}',
        "[",
        "]",
        ",",
        ";",
        "\n",
        "\r\n",
        '"',
        "prompt",
        "\ufeff",
        "\0",
        "1e999",
        "null",
        "\udcff",
    ]
    read = 0
    for text in noise(0, pieces):
        (file := Path(f"rows.{suffix}")).write_bytes(text.encode(errors="surrogateescape"))
        with suppress(InputError), muted():
            read += sum(isinstance(row.fields, dict) for row in read_rows(file, {"prompt"}))
    assert read


def test_overrides_give_a_config_that_loads_back_or_an_input_error():
    draws, loaded = random.Random(0), 0
    for value in noise(
        1, ["1", "0", ".", "e", "-", "[", "]", "{", "}", ": ", "a", "null", "true", "'", "~", "*", "&"], 1500
    ):
        with suppress(InputError):
            config = load_config({"model": "m", "data": "d"}, [f"{draws.choice(known_keys(Config))}={value}"])
            assert load_config(yaml.safe_load(yaml.safe_dump(config.as_dict()))).as_dict() == config.as_dict()
            loaded += 1
    assert loaded > 50 and parse_overrides(["a.b=c=d"]) == {"a.b": "c=d"}


@pytest.mark.parametrize(
    ("dialect", "first"),
    [
        ("colossalchat", []),
        ("bmtrain", ["finetune"]),
        *(("paddlenlp", [script]) for script in ("run_finetune.py", "run_dpo.py", "run_reward.py")),
        ("paddlenlp", ["run_rl.py", "job.json"]),
        *(("safe-rlhf", ["--module", f"safe_rlhf.{name}"]) for name in ("values.cost", "algorithms.ppo_lag")),
    ],
)
def test_foreign_flags_give_a_job_or_an_input_error(dialect, first):
    Path("job.json").write_text(json.dumps({"train_datasets": "alpaca", "use_rm_server": 0}))
    draws, translated = random.Random(0), 0
    flags = [f"--{key.name.removeprefix('--')}" for key in read_job(dialect, first)[0].table.values()]
    for _ in range(600):
        words = [
            w
            for _ in range(2)
            for w in (draws.choice(flags), draws.choice(["0", "-1", "2", "0.5", "inf", "x", "", "a:b"]))
        ]
        with suppress(InputError):
            translated += bool(read_job(dialect, [*first, *words]))
    assert translated > 50


def test_an_answer_is_found_whatever_text_comes_before_it():
    for text in noise(2, ["1", ",", ".", "-", "/", " ", "$", "####", "\\boxed{", "}", "{", "\\", "a", "\n", "e9", "0"]):
        assert final_number(f"{text}\n#### 1,250").value == 1250
        assert last_box(f"{text} \\boxed{{x^{{2}}}}") == "x^{2}"
        assert tagged_answer(f"<think>{text}</think><answer>7</answer>") == "7"
        final_number(text), last_box(text), tagged_answer(text)


def test_a_file_that_an_objective_misses_is_not_called_a_failed_write(offline):
    with pytest.raises(FileNotFoundError, match=r"weights\.json"):
        burnish.train(offline, method="sft", objective=lambda _: Path("weights.json").read_text())
