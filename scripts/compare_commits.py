"""Checks that a change leaves every result bit-identical: `compare_commits.py BEFORE [AFTER]`.

Trains each method under each parallel layout, and asynchronous and resumed runs, with the source of two commits. AFTER
is the working tree by default. Metrics, samples, weights and optimizer state must be equal, the times aside.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
Runs = dict[str, list[dict[str, Any]]]  # by name, the settings of each leg. Later legs resume

# Uses public names only, so that it runs under any commit.
DRIVER = """
import json, sys
import burnish

for name, legs in json.load(open(sys.argv[1])).items():
    for keys in legs:
        burnish.train(keys, output=name)
"""
FUNCTIONS = """
def checksum(completion_ids, **_):
    return [sum(ids) % 97 / 97 for ids in completion_ids]

def flat_but_one(prompts, completion_ids, **_):
    return [reward * ("Is 0" in prompt) for prompt, reward in zip(prompts, checksum(completion_ids))]

def coin(completion_ids, **_):
    return [float(sum(ids) % 5 == 0) for ids in completion_ids]

def imitate(results):
    from burnish.objectives.terms import Term
    return {"own": Term(sum(-(1 + r.sequence.score) * r.logprobs.sum() for r in results), "token", weight=1.0)}
"""


def plan_runs(inputs: Path, *, whole_matrix: bool) -> dict[int, Runs]:
    """By the number of ranks."""
    sys.path.insert(0, str(ROOT / "tests"))
    from support.layouts import LAYOUTS, SUBSET, make_cases

    (functions := inputs / "functions.py").write_text(FUNCTIONS)

    def plain(value: Any) -> str:
        return f"{functions}:{value.__name__}" if callable(value) else str(value)

    cases = json.loads(json.dumps(make_cases(inputs), default=plain))
    grpo, ppo, rows = cases["grpo-lora"] | {"lora": None, "ptx": None}, cases["ppo"], cases["sft"]["data"]
    several_steps = {"rollout.steps_per_round": 2, "rollout.passes": 2, "steps": 7}
    others = {
        **{f"grpo-{name}": grpo | {"rl.preset": name, "reward": f"{functions}:coin"} for name in ("dapo", "gspo")},
        "grpo-minibatches": grpo | several_steps | {"eval_data": rows},
        "grpo-kl-in-reward": grpo | {"rl.kl_in": "reward", "rl.whiten": True},
        "grpo-objective": grpo | {"objective": f"{functions}:imitate"},
        "grpo-dummy": grpo | {"rollout.engine": "dummy"},
        "grpo-async": grpo | {"rollout.workers": 1, "rollout.max_staleness": 1, "steps": 4},
        "ppo-minibatches": ppo | several_steps | {"kl": 0.1},
        "ppo-safe": ppo | {"bspo": None, "safety": {"cost": f"{functions}:checksum"}},
        "dpo-objective": cases["dpo-lora"] | {"objective": f"{functions}:imitate", "eval_data": rows},
        "simpo": cases["dpo-large-pairs"] | {"dpo.variant": "simpo", "eval.split": 0.3},
        "sft-dropout": cases["sft"] | {"lora": {"rank": 2, "dropout": 0.2}},
    }
    alone: Runs = {name: [keys] for name, keys in (cases | others).items()}
    for name in ("sft-dropout", "reward", "dpo-large-pairs", "ppo-minibatches", "grpo-minibatches", "grpo-async"):
        alone[f"{name}-resumed"] = [alone[name][0] | {"steps": 1}, alone[name][0]]
    runs = {1: alone}
    for layout, axes in LAYOUTS.items():
        ranks = math.prod(axes.get(axis, 1) for axis in ("data", "tensor", "pipeline"))
        for case in cases if whole_matrix else SUBSET.get(layout, ()):
            runs.setdefault(ranks, {})[f"{layout}-{case}"] = [cases[case] | {"parallel": axes}]
    return runs


def train(source: Path, inputs: Path, results: Path, ranks: int) -> None:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    command = [sys.executable, *launcher, str(inputs / "driver.py"), str(inputs / f"{ranks}.json")]
    variables = {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": str(inputs / "cache")}
    results.mkdir(parents=True)
    done = subprocess.run(command, cwd=results, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{source} failed on {ranks} ranks:\n{done.stderr[-4000:]}")
    (results / "done").touch()


def results_of(commit: str | None, folder: Path, ranks: int) -> Path:
    """A commit's results are kept in `folder`, and not made again."""
    name = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True)[:12] if commit else "tree"
    results, source = folder / name / str(ranks), folder / name / "src" if commit else ROOT / "src"
    if commit and (results / "done").exists():
        return results
    shutil.rmtree(results, ignore_errors=True)
    if not source.exists():
        source.parent.mkdir(exist_ok=True)
        archive = subprocess.check_output(["git", "archive", name, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", source.parent], input=archive, check=True)
    train(source, folder / "inputs", results, ranks)
    return results


def contents(run: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for file in run.rglob("*"):
        name = str(file.relative_to(run))
        if file.suffix == ".jsonl":
            found[name] = [json.loads(line) | {"seconds": None} for line in file.read_text().splitlines()]
        elif file.suffix == ".safetensors":  # the keys of its header come in any order
            data = file.read_bytes()
            end = 8 + int.from_bytes(data[:8], "little")
            found[name] = json.loads(data[8:end]), data[end:]
        elif file.name == "scoring.json":
            found[name] = file.read_bytes()
    assert found, f"{run} has no results"
    return found


def main(arguments: argparse.Namespace, folder: Path) -> int:
    if not (inputs := folder / "inputs").exists():
        inputs.mkdir(parents=True)
        (inputs / "driver.py").write_text(DRIVER)
        for ranks, runs in plan_runs(inputs, whole_matrix=arguments.all).items():
            (inputs / f"{ranks}.json").write_text(json.dumps(runs))
    different = 0
    for ranks in arguments.ranks or sorted(int(file.stem) for file in inputs.glob("*.json")):
        before, after = (results_of(commit, folder, ranks) for commit in (arguments.before, arguments.after))
        names = json.loads((inputs / f"{ranks}.json").read_text())
        for name in names:
            old, new = contents(before / name), contents(after / name)
            if files := sorted(file for file in old.keys() | new.keys() if old.get(file) != new.get(file)):
                different += 1
                print(f"{name} differs in {', '.join(files)}")
        print(f"Compared {len(names)} runs on {ranks} ranks.", flush=True)
    print(f"{different} differ." if different else "All are identical.")
    return int(different > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before")
    parser.add_argument("after", nargs="?")
    parser.add_argument("--all", action="store_true", help="every method under every layout, not a covering subset")
    parser.add_argument("--ranks", type=int, nargs="+", help="only the runs with these numbers of ranks")
    parser.add_argument("--folder", type=Path, help="keeps the inputs and each commit's results for the next call")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(parsed, (parsed.folder or Path(temporary)).resolve()))
