"""`burnish demo`."""

from burnish.compat.adoption import adopt
from burnish.config.loading import load_config, parse_overrides
from burnish.observe.terminal import printable
from burnish.training.run_folder import RunFolder

DEMO = {
    "method": "grpo",
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": "task:word_problems",
    "system_prompt": "Answer briefly.",
    "reward": "number",
    "steps": 30,
    "batch_size": 4,
    "optim.lr": 2e-5,
    "rollout": {"group_size": 8, "max_new_tokens": 24},
    "checkpoint.keep": 1,
}
_SHOWN = 5


def run_demo(settings: list[str]) -> None:
    seed = parse_overrides(settings).get("seed")
    config = load_config({**DEMO, "output": f"runs/demo-seed-{seed}" if seed else "runs/demo"}, settings)
    from burnish.training.start import run_training

    outcome = run_training(adopt(config))
    if outcome.evaluations:
        first, last = outcome.evaluations[0], outcome.evaluations[-1]
        samples = RunFolder(outcome.output).eval_samples.read()
        before, after = ([sample for sample in samples if sample["step"] == end["step"]] for end in (first, last))
        for pair in list(zip(before, after, strict=False))[:_SHOWN]:
            print(printable(f"\n{pair[0]['prompt']}  (answer: {pair[0]['answer']})"))
            for label, sample in zip(("before", "after "), pair, strict=True):
                print(printable(f"  {label}  reward {sample['reward']}  {' '.join(sample['completion'].split())}"))
        print(f"\nHeld-out reward: {first['reward']:.2f} before, {last['reward']:.2f} after {last['step']} steps.")
    print(f"The model is in {outcome.model}. Talk to it: burnish chat {outcome.output}")
