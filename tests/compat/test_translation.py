"""Other tools' settings to ours. tests/compat/dialects lists each tool's documented keys."""

import math
import runpy
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from pytest import approx

from burnish import InputError
from burnish.compat.datasets import sources_of
from burnish.compat.dialects import DIALECTS
from burnish.config.loading import load_config
from burnish.engine.schedules import learning_rate

from support.foreign import (
    PADDLE_PAIRS,
    PADDLE_SFT,
    PADDLE_YAML,
    PADDLENLP,
    SAFE_RLHF,
    colossal,
    job_of,
    translate,
    write_json,
)

HERE = Path(__file__).parent
markdown = runpy.run_path(str(HERE.parents[1] / "scripts" / "dialect_tables.py"))["markdown"]


def rows_of(dialect):
    return [key for table in DIALECTS[dialect].TABLES.values() for key in table]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_documented_key_has_a_row_and_the_docs_have_the_table(dialect):
    table, page = rows_of(dialect), (HERE.parents[1] / "docs" / f"from-{dialect}.md").read_text()
    known = {name for key in table for name in (key.name, key.short, key.also)}
    assert set((HERE / "dialects" / f"{dialect}.txt").read_text().split()) - known == set()
    assert all(key.becomes or key.note for key in table)
    assert page.endswith(markdown(DIALECTS[dialect].TABLES)), "run scripts/key-tables"


# Jobs in which, between them, every mapped key has something to act on.
_CPM = ["--model-config", "m.json", "--vocab", "v.txt", "--load", "x-3.pt", "--save", "s", "--train-iters", "99"]
_PADDLE_LORA = {"lora": 1, "bf16": 0, "fp16": 1, "lr_scheduler_type": "polynomial", "report_to": "wandb"}
_LAGRANGIAN = "--module safe_rlhf.algorithms.ppo_lag --actor_model_name_or_path a --reward_model_name_or_path r"
_LAGRANGIAN += " --cost_model_name_or_path c --train_datasets alpaca --ptx_datasets alpaca --ptx_coeff 1"
CONTEXTS = {
    "paddlenlp": [
        PADDLENLP | {"sharding_parallel_degree": 2, "do_eval": 1, "evaluation_strategy": "steps", "bf16": 0},
        PADDLENLP | {"rl_algorithm": "ppo", "use_rm_server": 0, "max_steps": -1},
        yaml.safe_load(PADDLE_YAML) | {"dynamic_sampling": 1, "enable_overlong_reward_buffer": 1, "kl_coeff": None},
        yaml.safe_load(PADDLE_YAML) | {"rl_algorithm": "ppo", "lr_scheduler_type": "cosine", "use_rm_server": 0},
        PADDLE_SFT | _PADDLE_LORA | {"do_eval": 1, "warmup_steps": 0, "save_total_limit": 1},
        *(PADDLE_PAIRS | {"loss_type": loss, "lora": 1} for loss in ("sigmoid", "simpo", "orpo")),
        PADDLE_PAIRS | {"process_reward": 0},
        {"model_name_or_path": "m", "train_datasets": "alpaca", "eval_datasets": "alpaca", "do_eval": 1}
        | {"fp16_opt_level": "O2", "normalizer_momentum": 0.5},
    ],
    "safe-rlhf": [
        SAFE_RLHF | {"eval_strategy": "steps", "bf16": False},
        SAFE_RLHF | {"eval_datasets": None, "eval_split_ratio": 0.1},
        ["--model_name_or_path", "m", "--train_datasets", "alpaca", "--scale_coeff", "0.1"],
        _LAGRANGIAN.split(),
    ],
    "colossalchat": [colossal('-ei 2 -ed \'{"a": "a.jsonl"}\''), colossal("-rt code -cv http://127.0.0.1:1")],
    "bmtrain": [
        *([stage, *_CPM, "--load-reward", "r"] for stage in ("rlhf", "simple_rlhf")),
        *([stage, *_CPM] for stage in ("pretrain", "reward")),
        ["finetune", *_CPM, "--delta-type", "lora", "--save-epochs", "0"],
        *(
            ["feedback_learning", *_CPM, "--feedback-learning-type", kind]
            for kind in ("RRHF", "dpo", "Stable-Alignment")
        ),
    ],
}
WORDS = [
    "other",
    "Jsonfile::other.json",
    "stage3",
    "org/actor",
    "none",
    "optimizer",
    "wandb",
    "lora",
    "DPO",
    '{"b": "b.jsonl"}',
    "http://127.0.0.1:2",
]


def other_values(key):
    if isinstance(key.kind, tuple):
        return key.kind
    if not key.becomes:
        return {bool: [not key.default], int: [4], float: [0.25]}.get(key.kind, ["other"])
    numbers = [2, 4, 64, 0.25, 1e-8, 2**17]
    return {bool: [0, 1], int: numbers, float: numbers}.get(key.kind, WORDS)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_changing_a_mapped_key_changes_the_config_and_changing_another_does_not(dialect):
    contexts = [(job, translate(dialect, job).as_dict(), job_of(dialect, job)[0].table) for job in CONTEXTS[dialect]]

    def changes(key):
        having = [(job, config) for job, config, table in contexts if table.get(key.name) == key]
        for job, config in having if key.becomes else having[:2]:
            for value in other_values(key):
                with suppress(InputError):
                    yield translate(dialect, job, f"--{key.name.removeprefix('--')}={value}").as_dict() != config

    assert [key.name for key in rows_of(dialect) if any(changes(key)) != bool(key.becomes)] == []


def test_paddlenlps_grpo_job(cli):
    Path("job.json").write_text('{"logging_dir": "first", ' + Path(write_json("job.json", PADDLENLP)).read_text()[1:])
    done = cli("from", "--print", "paddlenlp", "job.json")
    config = load_config(yaml.safe_load(done.out))
    assert (config.batch_size, config.rollout.group_size, config.rollout.steps_per_round, config.steps) == (2, 1, 1, 17)
    assert (config.ptx.batch_size, config.ptx.weight, config.ptx.halve) == (2, 16, True)
    assert (config.rl.baseline, config.kl, config.rl.kl_in, config.rl.kl_clip) == ("batch", 0.02, "loss", 50)
    assert (config.parallel.tensor, config.parallel.data, config.parallel.shard) == (8, 1, "none")
    assert config.log.links[0].at.endswith("vdl_log")
    cosine = [2e-7 + 1.8e-6 * (1 + math.cos(math.pi * (k - 0.51) / (17 - 0.51))) / 2 for k in range(1, 18)]
    assert [learning_rate(config.optim, done, 17) for done in range(17)] == approx(cosine)
    for line in (
        "source's behaviour: kl=0.001",
        "rl.baseline=none",
        "(a kernel switch): use_fusemt",
        "(only for ppo): critic_w",
    ):
        assert line in done.err


def test_paddlenlps_batch_arithmetic_follows_the_devices():
    sizes = {"per_device_prompt_batch_size": 8, "num_return_sequences": 4, "per_device_train_batch_size": 4}
    job = PADDLENLP | sizes | {"gradient_accumulation_steps": 2, "update_iters": 3, "tensor_parallel_degree": 2}
    config = translate("paddlenlp", job, "--devices", "8", "--sharding_parallel_degree", "4")
    assert (config.batch_size, config.rollout.steps_per_round, config.rollout.passes) == (8, 4, 3)
    assert (config.parallel.data, config.parallel.shard, config.rl.baseline) == (4, "optimizer", "group")
    assert translate("paddlenlp", job, "--devices=1").parallel.ranks == 1


def test_safe_rlhfs_job(cli):
    config = load_config(
        yaml.safe_load(cli("from", "--print", "--devices", 8, "safe-rlhf", write_json("a.json", SAFE_RLHF)).out)
    )
    assert (config.batch_size, config.parallel.data, config.parallel.shard, config.save_precision) == (
        128,
        8,
        "full",
        "bf16",
    )
    assert [learning_rate(config.optim, done, 422) for done in (6, 12)] == approx([1e-5, 2e-5])
    assert (config.reward_model.normalizer, config.reward_model.normalize) == ("moving_average", "never")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-t 4 -i 4 -ibs 8 -tbs 8 -zero 2", (4, 8, 32, 1)),
        ("-t 4 -i 4 -ibs 16 -tbs 8 -zero 2", (4, 8, 32, 2)),
        ("-t 4 -i 4 -ibs 24 -tbs 8 -zero 2", (4, 8, 32, 3)),
        ("-t 4 -i 2 -ibs 32 -tbs 8 -pp 2 -ptp 2 -mpt 3584", (2, 8, 16, 4)),
        ("-t 4 -i 4 -ibs 16 -tbs 16 -pp 2 -tmbs 4", (2, 8, 32, 2)),
        ("-t 4 -i 2 -ibs 32 -tbs 16 -pp 2 -ptp 2 -imbs 8", (2, 8, 32, 2)),
        ("-t 4 -i 2 -ibs 32 -tbs 32 -pp 4 -ptp 2", (1, 8, 32, 2)),
        ("-t 4 -i 2 -ibs 32 -tbs 32 -tMbs 2 -tmbs 2 -pp 2 -tp 2 -ptp 2", (1, 8, 32, 2)),
    ],
)
def test_colossalchats_batches(cli, flags, expected):
    config = load_config(yaml.safe_load(cli("from", "--print", "colossalchat", *colossal(flags), "seed=7").out))
    devices = config.parallel.ranks + config.rollout.workers * config.rollout.tensor
    assert (config.parallel.data, devices, config.batch_size, config.rollout.steps_per_round) == expected
    assert (config.system_prompt, config.seed, Path(config.output).name) == ("Box it: x=\\boxed{}", 7, "Math_Profile")


def test_colossalchats_lag_schedule_and_long_contexts(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    config = translate("colossalchat", colossal("-t 1 -i 1 -ibs 4 -tbs 2 -nb 1 -a DAPO"), "rollout.max_new_tokens=8")
    assert (config.rollout.max_staleness, config.rollout.lead, config.rollout.allow_long, config.kl) == (3, 2, True, 0)
    assert [learning_rate(config.optim, done, 4) for done in range(4)] == approx([1e-6, 1e-6, 5.5e-7, 5.5e-7])


def test_bmtrains_spellings_and_schedules():
    words = [
        "pretrain",
        "--model-c",
        "m.json",
        "--vocab=v.txt",
        "--lr",
        "1e-3",
        "--train-iters",
        "100",
        "--warmup",
        "10",
    ]
    scripts, noam = (
        translate("bmtrain", words),
        translate("bmtrain", words, "--lr-decay-style", "noam", "--devices", "2"),
    )
    assert [learning_rate(scripts.optim, done, 100) for done in (5, 11, 55)] == approx([0.0005, 0.00099972587, 0.00055])
    assert learning_rate(noam.optim, 10, 100) == approx(0.00031622777)
    assert (scripts.batch_tokens, noam.batch_tokens, noam.parallel.shard) == (32 * 512, 64 * 512, "full")
    tuned = translate(
        "bmtrain",
        ["finetune", "--load", "run", "--each-epoch-save", "False", "--save-epochs", "0"],
        "--delta-tuning",
        "--lora-layer",
        "project_v",
        "w_0",
        "seed=1",
    )
    assert (tuned.checkpoint.every_epochs, tuned.lora.targets, tuned.seed) == (0, ["v_proj", "gate_proj"], 1)
    assert (
        translate(
            "bmtrain", ["rlhf", "--load", "run", "--load-reward", "judge", "--avg-reward-bias", "-2"]
        ).rl.reward_bias
        == 2
    )


def test_dataset_specs():
    found = sources_of("key", "PKU-SafeRLHF-30K/test:1/4,alpaca:0,Jsonfile:2:~/a.jsonl,PKU-SafeRLHF/train:7/-1:b.json")
    assert [(own["path"], own.get("split"), own.get("proportion") or own["count"]) for own in found] == [
        ("PKU-Alignment/PKU-SafeRLHF-30K", "test", 0.25),
        (str(Path.home() / "a.jsonl"), None, 2),
        ("b.json", None, 7),
    ]


@pytest.mark.parametrize(
    ("dialect", "job", "message"),
    [
        ("paddle", [], "Did you mean 'paddlenlp'"),
        ("paddlenlp", ["none.json"], "none.json"),
        (
            "paddlenlp",
            PADDLENLP | {"learnig_rate": 1},
            "job.json: Unknown key 'learnig_rate'. Did you mean 'learning_rate'",
        ),
        ("paddlenlp", PADDLENLP | {"bf16": 2}, "bf16 should be 0, 1, true or false"),
        ("paddlenlp", PADDLENLP | {"per_device_train_batch_size": 0}, "at least 1"),
        ("paddlenlp", PADDLENLP | {"reward_server": None}, "must be its URL"),
        ("paddlenlp", PADDLENLP | {"train_datasets": "alpaca:-0.5"}, "is not a number, a/b or n/-1"),
        ("paddlenlp", PADDLENLP | {"train_datasets": "mine"}, "Give its file"),
        ("safe-rlhf", SAFE_RLHF | {"deepspeed_config": "ds.json"}, "Set zero_stage"),
        ("safe-rlhf", SAFE_RLHF | {"eval_split_ratio": 0.1}, "exactly one"),
        ("colossalchat", ["-t", "3", "-tp", "2"], "multiple of -tp"),
        ("colossalchat", ["-TBS", "3"], "Unknown flag '-TBS'"),
        ("colossalchat", ["-tbs"], "needs a value"),
        ("bmtrain", ["pretrain", "--dpo-beta", "1"], "Unknown flag"),
        ("bmtrain", ["pretrain", "--lo", "1"], "could be"),
        ("bmtrain", ["finetune", "--load", "x", "--delta-type", "compacter"], "PEFT has no compacter"),
        ("bmtrain", ["rlhf", "--load", "run"], "Give --load-reward"),
        ("bmtrain", ["rlhf", "--load", "run", "--load-reward", "r.pt"], "r.pt needs --model-config"),
        ("bmtrain", ["finetune"], "--model-config and --vocab"),
    ],
)
def test_a_bad_job_is_refused_with_the_cause(cli, dialect, job, message):
    done = cli("from", "--print", dialect, *([write_json("job.json", job)] if isinstance(job, dict) else job))
    assert done.code == 2 and message in done.err


def test_too_few_gpus_are_refused_with_the_override(cli, monkeypatch, llama, questions):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    done = cli(
        "from", "paddlenlp", write_json("job.json", PADDLENLP), {"model": llama, "data": questions, "device": "cuda"}
    )
    assert done.code == 2 and "the same batch here: parallel.data=2 parallel.tensor=1" in done.err


def test_other_data_is_read_under_the_jobs_column_names():
    job, named = PADDLENLP | {"prompt_key": "q", "label_key": "a"}, {"prompt": "q", "answer": "a"}
    Path("own.jsonl").touch()
    config = translate("paddlenlp", job, "data=own.jsonl", "eval_data=org/set", "ptx.data=own.jsonl")
    assert [own[0].columns for own in (config.data, config.eval_data, config.ptx.data)] == [named, named, {}]
    assert translate("paddlenlp", job | {"train_datasets": None}, "data=own.jsonl").data[0].columns == named
    assert translate("paddlenlp", job, "data=own.jsonl", "columns.prompt=x").data[0].columns == {"answer": "a"}
    assert translate("paddlenlp", PADDLENLP, "data=own.jsonl").data[0].columns == {}  # not PKU's response_0


@pytest.mark.parametrize(("given", "whiten"), [(None, True), (True, True), (False, False)])
def test_reinforce_whitens_unless_the_job_says_not_to(given, whiten):
    job = PADDLENLP | {"rl_algorithm": "reinforce_plus_plus", "normalize_advantage": given}
    assert translate("paddlenlp", job).rl.whiten == whiten


@pytest.mark.parametrize("name", ["a.txt", "a.MD", "a.txt.gz"])
def test_bmtrain_takes_plain_text_as_it_is(name):
    Path(name).touch()
    job = ["pretrain", *_CPM, "--val-dataset"]
    for config in (
        translate("bmtrain", [*job, name, "--dataset", name]),
        translate("bmtrain", [*job, "records"], f"data={name}", f"eval_data={name}"),
    ):
        assert [Path(own[0].path).name for own in (config.data, config.eval_data)] == [name, name]
        assert not config.data[0].path.startswith("bmtrain:") and not config.eval_data[0].path.startswith("bmtrain:")


def test_a_null_output_is_the_default_and_one_that_is_no_path_is_refused():
    config = translate("paddlenlp", PADDLENLP, "output=null")
    assert Path(config.output).name != "out" and [link.name for link in config.log.links] == ["tensorboard"]
    with pytest.raises(InputError, match="output"):
        translate("paddlenlp", PADDLENLP, "output=[a]")


@pytest.mark.parametrize(
    ("trackers", "project"), [("tensorboard", None), ("[]", None), ("[tensorboard, wandb]", "Math Profile")]
)
def test_the_jobs_project_goes_with_wandb(trackers, project):
    assert translate("colossalchat", colossal(""), f"log.trackers={trackers}").log.project == project


def test_colossalchat_decays_every_weight():
    optim = translate("colossalchat", ["python", "rl_example.py", *colossal("")]).optim
    assert (optim.weight_decay, optim.no_decay) == (0.01, [])


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("colossalchat colossalai run --nproc_per_node 4 train_sft.py --pretrain m", "method=sft"),
        ("colossalchat torchrun examples/training_scripts/train_rm.py --pretrain m", "method=reward"),
        ("colossalchat train_dpo.py --pretrain m", "method=dpo"),
        ("colossalchat bash train_ppo.sh", "method=ppo"),
        ("colossalchat --pretrain m --dataset d", "train_sft.py"),
        ("paddlenlp python -m paddle.distributed.launch --gpus 0,1 run_pretrain.py", "method=pretrain"),
        ("paddlenlp python reward_server.py --port 1", "burnish serve"),
        ("safe-rlhf deepspeed --module safe_rlhf.algorithms.ppo_reward_shaping", "--lambda_lr 0"),
        ("safe-rlhf python3 -m safe_rlhf.serve.cli --model_name_or_path m", "burnish chat"),
        ("safe-rlhf bash scripts/sft.sh --output_dir o", "Give the command that it launches"),
        ("bmtrain torchrun --nnodes=1 sft_llama.py", "method=sft"),
    ],
)
def test_another_script_is_refused_with_the_command_that_does_its_job(cli, line, advice):
    done = cli("from", *line.split())
    assert done.code == 2 and advice in done.err
