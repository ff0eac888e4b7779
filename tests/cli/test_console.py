"""The console, `check` and the help say what matters first."""

import re
from pathlib import Path
from typing import get_args

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from burnish.cli.help import COMMON_KEYS
from burnish.config.loading import known_keys, load_config
from burnish.config.methods import Method
from burnish.config.schema import Config
from burnish.observe.headlines import headlines, headlines_by_set

from support import tiny


@pytest.mark.parametrize(
    ("metrics", "shown"),
    [
        ({"lr": 1, "loss": 2.34567, "grad_norm": 3}, "loss 2.346"),
        (
            {"loss": 0, "reward": 1, "reward/a": 1, "kl": None, "truncated": 0, "failed": 2},
            "reward 1  loss 0  failed 2",
        ),
        ({"kl": 4, "reward/a": 1, "reward/b": 2, "reward": 3}, "reward 3  reward/a 1  reward/b 2  kl 4"),
        ({"completion_length": 9, "pass@1": 0, "pass@4": 1}, "pass@1 0  pass@4 1  completion_length 9"),
        ({"multiplier": 3, "unsafe": 0, "cost": 2}, "cost 2  unsafe 0  multiplier 3"),
        ({"loss": 2, "divergence": 2}, "divergence 2"),
        ({"desirable_reward": 1, "undesirable_reward": -1}, "desirable_reward 1  undesirable_reward -1"),
        ({"turns": 3, "tool_calls": 2, "tool_errors": 0}, "turns 3  tool_calls 2  tool_errors 0"),
    ],
)
def test_each_methods_own_metrics_are_shown(metrics, shown):
    assert headlines(metrics) == shown


def test_each_set_of_an_evaluation_is_shown_with_the_metric_that_chooses_the_best():
    metrics = {"reward": 2, "a/records": 5, "a/reward": 1, "a/surprise": 7, "b/records": 5, "b/reward": 3}
    assert headlines_by_set(metrics, ["a/surprise"]) == {"a": "reward 1  surprise 7", "b": "reward 3"}


def test_dpo_logs_each_sides_reward_and_log_prob(cli, offline):
    row = {"prompt": "Hi", "chosen": "yes", "rejected": "no way"}
    keys = offline | {"method": "dpo", "data": tiny.write_jsonl(Path("pair.jsonl"), [row]), "steps": 2, "batch_size": 1}
    done = cli("train", keys)
    assert re.search(r"step 2/2  loss \S+  accuracy 1  margin \S+  chosen_reward \S+  rejected_reward ", done.err)
    first, second = tiny.read_jsonl(Path("run/metrics.jsonl"))
    model, tokenizer = (kind.from_pretrained(keys["model"]) for kind in (AutoModelForCausalLM, AutoTokenizer))
    for side in ("chosen", "rejected"):
        ids = torch.tensor([tokenizer.encode(f"<s>u:Hi</s>a:{row[side]}</s>", add_special_tokens=False)])
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        assert first[f"{side}_logprob"] == pytest.approx(logprobs[-len(row[side]) - 1 :].sum().item(), abs=1e-4)
        gain = second[f"{side}_logprob"] - first[f"{side}_logprob"]
        assert second[f"{side}_reward"] == pytest.approx(0.1 * gain, abs=1e-5) and abs(gain) > 1e-3


def test_check_starts_with_the_record_and_ends_with_the_settings_that_are_no_defaults(cli, grpo):
    short, whole = (cli("check", grpo, "lora={}", *flags).out for flags in ((), ("--all",)))
    assert short.startswith("# First record") and len(short.splitlines()) < 60
    settings = [yaml.safe_load(text[text.index("# Config") :]) for text in (short, whole)]
    assert "top_p" not in short and settings[1]["rollout"]["top_p"] == 1 and settings[0]["method"] == "grpo"
    assert load_config(settings[0]) == load_config(settings[1])


def test_the_help_of_train_names_real_keys_and_every_method(cli):
    shown, keys = cli("train", "--help").out, ", ".join(COMMON_KEYS).split(", ")
    assert set(keys) <= set(known_keys(Config)) and all(f"\n    {names}  " in shown for names in COMMON_KEYS)
    assert set(get_args(Method)) <= set(re.findall(r"\w+", COMMON_KEYS["method"]))
