"""PPO teaches DistilGPT-2 to continue film reviews positively: `sentiment.py OUTPUT [key=value ...]`."""

import itertools
import math
import random
import sys
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure

import burnish
from burnish.config.loading import parse_overrides
from burnish.training.run_folder import RunFolder
from burnish.training.trainer import Outcome

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
READER = "openai-community/gpt2"  # takes no part in training
OPENINGS = ("", "I thought ", "Honestly, ", "In the end, ", "To me, ", "My sister said ", "Last night ", "Overall, ")
SUBJECTS = "film movie plot script acting ending cast story soundtrack sequel director dialogue".split()  # noqa: SIM905
VERBS = ("was", "is", "seemed", "felt")


def prompts() -> list[dict[str, str]]:
    texts = [
        f"{opening}the {subject} {verb}" for opening, subject, verb in itertools.product(OPENINGS, SUBJECTS, VERBS)
    ]
    random.Random(0).shuffle(texts)
    return [{"prompt": text[0].upper() + text[1:]} for text in texts]


@torch.no_grad()
def perplexity(samples: list[dict]) -> float:
    network = transformers.AutoModelForCausalLM.from_pretrained(READER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(READER)
    texts = [tokenizer(sample["prompt"] + sample["completion"], return_tensors="pt").input_ids for sample in samples]
    return math.exp(sum(float(network(ids, labels=ids).loss) for ids in texts) / len(texts))


def draw(outcome: Outcome) -> None:
    figure = Figure((8, 2.6), layout="constrained")
    titles = {"reward": "Probability of POSITIVE", "answer_kl": "KL, nats per answer"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for lines, style, label in ((outcome.metrics, "-", "training"), (outcome.evaluations, "o", "held out")):
            axes.plot([line["step"] for line in lines], [line[name] for line in lines], style, label=label)
        axes.set(title=title, xlabel="step")
    axes.legend()
    figure.savefig(outcome.output / "sentiment.png", dpi=100)


def main(output: Path, overrides: list[str]) -> None:
    rows = prompts()
    config = {
        **{"method": "ppo", "model": "distilbert/distilgpt2", "chat_template": "none", "output": output},
        **{"data": rows[128:], "eval_data": rows[:128], "reward": {"source": f"model:{JUDGE}", "label": "POSITIVE"}},
        **{"steps": 24, "batch_size": 32, "optim.lr": 3e-5, "kl": 0.03, "eval.every": 12},
        "rollout": {"max_new_tokens": 16, "min_new_tokens": 16},
    }
    outcome = burnish.train(config, **parse_overrides(overrides))
    draw(outcome)
    samples = RunFolder(outcome.output).eval_samples.read()
    for line in (outcome.evaluations[0], outcome.evaluations[-1]):
        own = [sample for sample in samples if sample["step"] == line["step"]]
        figures = f"reward {line['reward']:.3f}, KL {line['answer_kl']:.2f}, perplexity {perplexity(own):.0f}"
        print(f"step {line['step']}: {figures}")
        print(*(f"  {sample['prompt'] + sample['completion']!r}" for sample in own[:8]), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
