from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return import_module("gpu")


@pytest.mark.parametrize(
    ("name", "side"),
    [*((name, "Burnish") for name in ("decode", "grpo", "agent", "sft", "lora")), ("agent", "Transformers loop")],
)
def test_a_side_does_the_stated_work(benchmark, tmp_path, name, side):
    job = replace(benchmark.JOBS[name].shrunk(), steps=2)
    benchmark.make_model(job, tmp_path / "model")
    assert benchmark.measure(benchmark.sides_of(job)[side], job, tmp_path / "model").peak_gib  # it checks the tokens


def test_the_first_run_goes_on_after_a_failure_and_a_time_out_and_keeps_what_they_printed(benchmark, tmp_path):
    first_run, file = import_module("first_gpu_run"), tmp_path / "results.md"
    programs = {
        "fails": "import sys; print('half way'); sys.exit('the cause')",
        "hangs": "import time; print('begun'); time.sleep(600)",
        "works": "import os; print('offline', os.environ['HF_HUB_OFFLINE'])",
    }
    parts = [first_run.Part(name, ["-S", "-c", code], 1 if name == "hangs" else 3) for name, code in programs.items()]
    assert not first_run.run_all(parts, 12, file)
    sections = file.read_text().split("\n## ")[1:]
    expected = [
        ("fails: failed", "half way", "the cause"),
        ("hangs: ran out of time", "begun"),
        ("passed", "offline 1"),
    ]
    assert all(text in section for section, texts in zip(sections, expected, strict=True) for text in texts), sections


def test_decoding_reads_the_weights_each_prompt_once_and_each_completion(benchmark, tmp_path):
    job = benchmark.JOBS["grpo"].shrunk()
    benchmark.make_model(job, tmp_path)
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    weights = sum(m.weight.nbytes for m in network.modules() if isinstance(m, torch.nn.Linear))
    per_token = 2 * 2 * 2 * 16 * 2  # layers, keys and values, key heads, their size, bytes
    assert benchmark.decoding_bytes(job) == sum(weights + (2 * 12 + 16 * slot) * per_token for slot in range(7))


def test_flops_are_six_per_weight_and_token_and_the_causal_half_of_attention(benchmark, tmp_path):
    job = benchmark.JOBS["sft"].shrunk()
    benchmark.make_model(job, tmp_path)
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    weights = sum(m.weight.numel() for m in network.model.modules() if isinstance(m, torch.nn.Linear))
    attention = 3 * 2 * (2 * 19 * 19 * 64) // 2  # forward and backward, two products, half of the scores
    assert benchmark.step_flops(job) == 2 * (6 * 19 * weights + 2 * attention + 6 * 8 * network.lm_head.weight.numel())
