"""A layout changes nothing. `-m matrix` runs every case under every layout; the default is a covering subset."""

import json
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from pytest import approx

import burnish
from burnish.engine.model_engine import ModelEngine
from burnish.model.forward import Model
from burnish.model.kernels.attention import KernelAttention
from burnish.model.output_layer import OutputLayer
from burnish.model.patches import fused_layers
from burnish.parallel.launcher import launch
from burnish.sampling.builtin import TreeSampler
from burnish.sampling.eager import EagerSampler
from burnish.sampling.sampler import Sampler

from support import tiny
from support.layouts import (
    LAYOUTS,
    PRELOAD,
    SHAPE,
    SUBSET,
    assert_same_curve,
    make_cases,
    ranks_of,
    run_all,
    train_together,
)

PATHS = {
    "prefix tree": (Model, "hidden_states"),
    "attention kernel": (KernelAttention, "__call__"),
    "fused layers": (fused_layers, "_forward"),
    "tiled output layer": (OutputLayer, "logprobs"),
    "tree sampler": (TreeSampler, "step"),
    "eager forward": (Model, "_run_eager"),
    "eager sampler": (EagerSampler, "step"),
}
# Only calls inside these count, since the probes at load try paths that may then be given up.
WORK = {"train": (ModelEngine, "forward_backward"), "sample": (Sampler, "_spread")}


def train_watched(keys):
    """The outcome, and the paths that training and sampling took on any rank."""
    running, taken = [], set()

    def watched(name, function):
        def call(*arguments, **keywords):
            if name in PATHS and WORK.keys() & running:
                taken.add(name)
            running.append(name)
            result = function(*arguments, **keywords)
            running.pop()
            return result

        return call

    with ExitStack() as patches:
        for name, (owner, attribute) in (PATHS | WORK).items():
            patches.enter_context(patch.object(owner, attribute, watched(name, getattr(owner, attribute))))
        outcome = burnish.train(keys)
    by_rank = [taken]
    if dist.is_initialized():
        dist.all_gather_object(by_rank := [None] * dist.get_world_size(), taken)
    return outcome, set().union(*by_rank)


def train_all_watched(runs):
    return {name: train_watched(keys) for name, keys in runs.items()}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def cases(home):
    return make_cases(home)


@pytest.fixture(scope="module")
def watched_alone(cases, home):
    return cache(lambda name: train_watched(cases[name] | {"output": home / f"{name}-alone"}))


@pytest.fixture(scope="module")
def alone(watched_alone):
    return lambda name: watched_alone(name)[0]


def assert_took_the_fast_paths(taken, taken_alone, keys):
    assert {"prefix tree", "fused layers"} <= taken_alone and not {"eager forward", "eager sampler"} & taken_alone
    assert ("tree sampler" in taken_alone) == ("rollout" in keys)
    assert taken == taken_alone, keys["output"]


def compare(pairs, ranks, cases, watched_alone):
    runs = {pair: cases[pair[1]] | {"parallel": LAYOUTS[pair[0]], "output": "-".join(pair)} for pair in pairs}
    results = launch(partial(train_all_watched, runs), ranks, "cpu", 120, PRELOAD)
    for (layout, case), (outcome, taken) in results.items():
        expected, taken_alone = watched_alone(case)
        assert_took_the_fast_paths(taken, taken_alone, runs[layout, case])
        assert_same_curve(outcome, expected, f"{case} under {layout}")
        assert any(line["grad_norm"] for line in outcome.metrics)
        if case == "rrhf":
            ours, theirs = (
                {r.pop("name"): r for r in tiny.read_jsonl(o.output / "statistics.jsonl")} for o in (outcome, expected)
            )
            assert ours == {name: {k: approx(v, abs=1e-4) for k, v in row.items()} for name, row in theirs.items()}
        if case == "reward":
            ours, theirs = (json.loads((o.model / "scoring.json").read_text()) for o in (outcome, expected))
            assert ours["normalizer"] == approx(theirs["normalizer"], abs=1e-5)


@pytest.mark.parametrize("ranks", [2, 4])
def test_layouts_match_one_process(ranks, cases, watched_alone):
    assert {case for names in SUBSET.values() for case in names} == set(cases)
    pairs = [(layout, case) for layout, names in SUBSET.items() if ranks_of(layout) == ranks for case in names]
    compare(pairs, ranks, cases, watched_alone)


@pytest.mark.matrix
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_whole_matrix(layout, cases, watched_alone):
    compare([(layout, case) for case in cases], ranks_of(layout), cases, watched_alone)


def test_a_checkpoint_resumes_under_any_other_layout(cases, alone):
    split, full = LAYOUTS["pipeline2-tensor2"], {"data": 4, "shard": "full"}
    names = ("ppo", "dpo-lora")
    burnish.train(cases["ppo"], steps=1, output="alone-first")

    def leg(name, output, steps, layout):
        return {(output, steps): cases[name] | {"output": output, "steps": steps, "parallel": layout}}

    runs = leg("ppo", "alone-first", 3, split) | leg("ppo", "then-alone", 2, split)
    for name in names:
        runs |= leg(name, name, 2, split) | leg(name, name, 3, full)
    runs |= leg("sft", "whole", 3, split) | leg("sft", "broken", 2, split) | leg("sft", "broken", 3, split)
    outcomes = train_together(runs, 4)
    assert len(list(Path("then-alone/checkpoints/step-2/optimizer").glob("*.safetensors"))) == 4
    assert_same_curve(burnish.train(cases["ppo"], output="then-alone"), alone("ppo"))
    assert_same_curve(outcomes["alone-first", 3], alone("ppo"))
    for name in names:
        assert_same_curve(outcomes[name, 3], alone(name), name)
    tiny.assert_identical(Path("whole/model"), Path("broken/model"))


def in_16_bits(runs):
    """As on hardware that has both types."""
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_fp16_supported = lambda: True
    return run_all(runs)


def test_16_bit_training_and_a_16_bit_base_model_under_a_layout(cases, alone):
    transformers.AutoModelForCausalLM.from_pretrained(
        halves := tiny.make_model(Path("halves"), **SHAPE), dtype=torch.bfloat16
    ).save_pretrained(halves)
    resumed = cases["sft"] | {"model": halves, "micro_tokens": 99, "parallel": {"pipeline": 2}}
    runs = {"whole": resumed | {"output": "whole"}, "first": resumed | {"steps": 1}, "rest": resumed}
    for precision, layout in product(("bf16", "fp16"), ("shard-full", "pipeline2", "tensor2-sequence")):
        keys = {"precision": precision, "parallel": LAYOUTS[layout], "optim.loss_scale.initial": 256, "steps": 1}
        runs[precision, layout] = cases["rrhf"] | keys | {"output": precision + layout}
    outcomes = launch(partial(in_16_bits, runs), 2, "cpu", 120, PRELOAD)
    tiny.assert_identical(outcomes.pop("whole").model, outcomes.pop("rest").model)
    exact = alone("rrhf").metrics[0]
    for line in (outcome.metrics[0] for name, outcome in outcomes.items() if name != "first"):
        assert line["grad_norm"] != exact["grad_norm"]
        assert (line["loss"], line["grad_norm"]) == approx((exact["loss"], exact["grad_norm"]), rel=0.05)


def test_other_architectures_and_a_reward_model_that_cannot_split(tmp_path, cases, model_of):
    judge = burnish.train(cases["reward"], model=model_of("gpt2"), steps=1, output="judge").model
    halves = tiny.make_model(tmp_path / "in-16-bits", **SHAPE)
    transformers.AutoModelForCausalLM.from_pretrained(halves, dtype=torch.bfloat16).save_pretrained(halves)
    runs = {
        "gpt2": cases["grpo-flat"] | {"model": model_of("gpt2"), "parallel": {"pipeline": 2}},
        "capped": cases["sft"] | {"model": model_of("capped"), "parallel": {"pipeline": 2}},
        "experts": cases["sft"] | {"model": model_of("experts"), "parallel": {"tensor": 2, "sequence": True}},
        "alibi": cases["grpo-flat"] | {"model": model_of("alibi"), "parallel": {"data": 2, "shard": "optimizer"}},
        "judged": cases["grpo-flat"] | {"reward": f"model:{judge}", "parallel": {"tensor": 2}},
        "halves": cases["dpo-lora"] | {"model": halves, "parallel": LAYOUTS["shard-full"] | {"offload": "parameters"}},
    }
    for name, outcome in train_together({name: keys | {"output": name} for name, keys in runs.items()}, 2).items():
        assert_same_curve(outcome, burnish.train(runs[name] | {"parallel": {}}, output=f"{name}-alone"), name)
    network, report = transformers.AutoModelForCausalLM.from_pretrained("experts/model", output_loading_info=True)
    assert not any(report.values()) and network.dtype == torch.float32


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("llama", "parallel.tensor=4", "takes the degrees 1, 2."),
        ("gpt2", "parallel.tensor=2", "takes only 1"),
        ("llama", "parallel.pipeline=3", "takes 1 to 2 stages"),
        ("alibi", "parallel.pipeline=2", "takes the eager fallback"),
        ("llama", "parallel.sequence=true", "needs tensor above 1"),
        ("llama", "parallel.offload=parameters", "needs shard full"),
    ],
)
def test_a_layout_that_the_model_cannot_take_is_refused_before_loading(grpo, cli, model_of, model, settings, message):
    done = cli("train", grpo | {"model": model_of(model)}, settings)
    assert done.code == 2 and message in done.err
    assert not Path("run").exists()
