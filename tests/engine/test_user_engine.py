"""`burnish.Engine`, and the example loops that are written on it."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx

import burnish
from burnish import InputError

from support import tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
ON_CPU = {"device": "cpu", "precision": "fp32", "optim": {"lr": 1e-3, "eps": 1e-5}}
PAIRS = [{"prompt": f"Is {n} big?", "chosen": "yes" + "!" * n, "rejected": "no"} for n in range(12)]


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}_loop.py"))


def figures(metrics, *names):
    return [line[name] for line in metrics for name in names]


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_grpo_example_reaches_the_built_in_methods_figures(llama, lora):
    rows = [{"question": f"What is {n}?"} for n in range(12)]
    keys = {"model": llama, "lora": lora, "rollout": {"group_size": 4, "max_new_tokens": 6}, **ON_CPU}
    keys["rollout"]["eos_ids"] = list(range(3, 40))

    def reward(text, row):
        return float(len(text) % 2 and "0" not in row["question"])

    def rewards(completion_ids, question, **_):
        texts = engine.tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        return [reward(text, {"question": asked}) for text, asked in zip(texts, question, strict=True)]

    engine = burnish.Engine(**keys)
    ours = list(example("grpo")["train"](engine, rows, reward, steps=3, batch_size=4))
    built_in = burnish.train(keys, data=rows, reward=rewards, steps=3, batch_size=4, shuffle=False).metrics
    names = ("loss", "grad_norm", "reward", "computed_tokens")
    assert figures(ours, *names) == approx(figures(built_in, *names), rel=1e-4, abs=1e-6)
    assert all(figures(ours, "grad_norm"))


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_the_dpo_example_reaches_the_built_in_methods_weights(llama, lora):
    keys = {"model": llama, "lora": lora, **ON_CPU}
    engine = burnish.Engine(**keys)
    ours = list(example("dpo")["train"](engine, PAIRS, batch_size=4))
    built_in = burnish.train(keys, method="dpo", data=PAIRS, batch_size=4, shuffle=False)
    assert figures(ours, "loss", "grad_norm") == approx(figures(built_in.metrics, "loss", "grad_norm"), rel=1e-4)
    engine.save("saved")
    torch.testing.assert_close(tiny.weights(Path("saved")), tiny.weights(built_in.model), atol=2e-5, rtol=0)


def imitate(results):
    return {"loss": burnish.Term(-sum(result.logprobs.sum() for result in results), "token", weight=1.0)}


def step(engine):
    groups = engine.sample(["Hi", [{"role": "user", "content": "Ho"}], [1, 70, 71]], group_size=2, max_new_tokens=4)
    return engine.forward_backward(groups, imitate) | engine.optim_step()


@pytest.mark.parametrize("lora", [None, {"rank": 2, "dropout": 0.2}])
def test_a_loaded_engine_goes_on_exactly_and_keeps_its_reference(llama, lora):
    first, second = (burnish.Engine(model=llama, lora=lora, **ON_CPU) for _ in range(2))
    probe = [[first.encode("Hi", "there")]]
    [start] = first.forward(probe)
    step(first)
    first.save("saved")
    Path("saved/notes.txt").write_text("mine")
    step(first)
    first.save("saved")
    second.load("saved")
    assert [step(first), step(first)] == [step(second), step(second)]
    assert torch.equal(second.reference().forward(probe)[0].logprobs, start.logprobs)
    assert not torch.equal(second.forward(probe)[0].logprobs, start.logprobs)
    assert [file.name for file in Path("saved").iterdir() if "notes" in file.name or "kept" in file.name] == [
        "notes.txt"
    ]


def test_a_saved_folder_gives_the_engines_log_probs_in_plain_transformers(llama):
    engine = burnish.Engine(model=llama, **ON_CPU)
    step(engine)
    engine.save("saved")
    sequence = engine.encode("Hi", "there")
    _, expected = tiny.logprobs_by_hand(transformers.AutoModelForCausalLM.from_pretrained("saved"), sequence)
    torch.testing.assert_close(engine.forward([[sequence]])[0].logprobs, expected, atol=1e-5, rtol=0)


def test_a_call_that_raises_leaves_no_gradient_behind(llama):
    engine, calls = burnish.Engine(model=llama, micro_tokens=1, **ON_CPU), []
    groups = [[engine.encode("Hi", text)] for text in ("a", "bb")]

    def fails_once(results):
        calls.append(1)
        return imitate(results) if len(calls) != 2 else 1 / 0

    with pytest.raises(ZeroDivisionError):
        engine.forward_backward(groups, fails_once)
    retried = engine.forward_backward(groups, fails_once) | engine.optim_step(lr=0)
    assert retried == engine.forward_backward(groups, imitate) | engine.optim_step(lr=0)


def test_two_calls_in_a_step_drop_different_units(llama):
    engine = burnish.Engine(model=llama, lora={"rank": 2, "dropout": 0.5}, **ON_CPU)
    step(engine)
    groups = [[engine.encode("Hi", "there")]]
    assert engine.forward_backward(groups, imitate)["loss"] != engine.forward_backward(groups, imitate)["loss"]


def test_the_callers_random_state_is_left_alone(llama):
    before = torch.get_rng_state()
    step(burnish.Engine(model=llama, lora={"rank": 2}, **ON_CPU))
    assert torch.equal(torch.get_rng_state(), before)


def test_what_an_engine_cannot_do_is_refused(llama):
    with pytest.raises(InputError, match=r"no key 'optim\.warmup'"):
        burnish.Engine(model=llama, optim={"warmup": 5})
    with pytest.raises(InputError, match="torchrun --nproc-per-node=2"):
        burnish.Engine(model=llama, parallel={"data": 2})
    engine = burnish.Engine(model=llama, max_length=16)
    pair = [engine.encode("Hi", "a", score=1), engine.encode("Hi", "b")]
    burnish.Engine(model=llama, lora={"rank": 2}).save("adapter")

    def per(unit):
        return lambda results: {"loss": imitate(results)["loss"]._replace(per=unit)}

    for call, words in [
        (lambda: engine.sample(["Hi"], workers=2), "takes no 'workers'"),
        (lambda: engine.sample(["Hi"], top_p=2), "top_p"),
        (lambda: engine.sample(["Hi" * 9]), "max_length=16"),
        (lambda: engine.forward([[engine.encode("Hi", "there" * 9)]]), "max_length is 16"),
        (lambda: engine.sample("Hi"), "list of prompts"),
        (lambda: engine.sample([[1, tiny.VOCABULARY]]), "from 0 to 259"),
        (lambda: engine.forward(pair), "Each group"),
        (lambda: engine.forward_backward([pair, []], imitate), "Each group"),
        (lambda: engine.forward_backward([pair], per("pair"), whole_groups=False), "cannot be per 'pair'"),
        (lambda: engine.forward_backward([pair], per("token/typo")), "cannot be per 'token/typo'"),
        (lambda: engine.forward_backward([pair], per("max")), "cannot be per 'max'"),
        (lambda: engine.load("adapter"), "saved with lora"),
        (lambda: engine.save(llama), "did not write"),
        (lambda: engine.load(llama), "give it as model"),
    ]:
        with pytest.raises(InputError, match=words):
            call()


SCRIPT = """
import json, runpy, sys
import burnish

train, (model, keys, rows) = runpy.run_path(sys.argv[1])["train"], json.loads(sys.argv[2])
for index, parallel in enumerate([{"shard": "full"}, {"tensor": 2}]):
    with burnish.Engine(model=model, parallel=parallel, **keys) as engine:
        list(train(engine, rows[:8], batch_size=4))
        engine.save(f"saved-{index}")
        engine.load(f"saved-{index}")
        list(train(engine, rows[8:], batch_size=4))
        groups = engine.sample(["Hi", "Ho"], group_size=2, max_new_tokens=4)
        open(f"samples-{index}.json", "w").write(json.dumps([one.ids.tolist() for group in groups for one in group]))
        engine.save(f"saved-{index}")
"""


def test_under_torchrun_an_engine_gives_what_it_gives_alone(llama):
    Path("loop.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = [EXAMPLES / "dpo_loop.py", json.dumps([llama, ON_CPU, PAIRS])]
    done = subprocess.run([*launcher, "loop.py", *arguments], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]
    engine = burnish.Engine(model=llama, **ON_CPU)
    list(example("dpo")["train"](engine, PAIRS, batch_size=4))
    engine.save("alone")
    samples = [
        one.ids.tolist() for group in engine.sample(["Hi", "Ho"], group_size=2, max_new_tokens=4) for one in group
    ]
    for index in range(2):
        torch.testing.assert_close(tiny.weights(Path(f"saved-{index}")), tiny.weights(Path("alone")), atol=1e-4, rtol=0)
        assert json.loads(Path(f"samples-{index}.json").read_text()) == samples
