"""Each offline method on real data, at its default rate: `real_data.py DATA [TRIAL ...]`."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from workloads import MODEL

import burnish
from burnish.config.loading import load_config
from burnish.training.job import Job

COMMON = {"device": "cpu", "precision": "fp32", "checkpoint.every": 0}


def change(keys: dict[str, Any], *names: str) -> dict[str, Any]:
    outcome = burnish.train(COMMON | keys)
    before, after = outcome.evaluations
    changes = ", ".join(f"{name} {before[name]:.4f} -> {after[name]:.4f}" for name in names)
    print(f"{keys['method']}: {len(outcome.metrics)} steps, {after['records']} held out: {changes}", flush=True)
    return after


def pretrain(data: Path, folder: Path) -> None:
    """A byte-level Llama of 0.9M parameters, against add-one bigrams on the same bytes."""
    text = (data / "tinyshakespeare" / "input.txt").read_bytes()
    cut = len(text) * 9 // 10
    (folder / "train.txt").write_bytes(text[:cut])
    (folder / "test.txt").write_bytes(text[cut:])
    pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder / "shape")
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    transformers.LlamaConfig(vocab_size=len(pieces), **sizes).save_pretrained(folder / "shape")
    keys = {"method": "pretrain", "model": folder / "shape", "output": folder / "run", "max_length": 256}
    change(keys | {"data": folder / "train.txt", "eval_data": folder / "test.txt"}, "loss")

    symbols, ids = np.unique(np.frombuffer(text, np.uint8), return_inverse=True)
    counts = np.ones((len(symbols), len(symbols)))
    np.add.at(counts, (ids[: cut - 1], ids[1:cut]), 1)
    print(f"bigram: loss {-np.log(counts / counts.sum(1, keepdims=True))[ids[cut:-1], ids[cut + 1 :]].mean():.4f}")


def sft(data: Path, folder: Path) -> None:
    keys = {"method": "sft", "model": MODEL, "output": folder, "steps": 6, "eval.limit": 32}
    change(keys | {"data": data / "gsm8k" / "train.jsonl", "eval_data": data / "gsm8k" / "test.jsonl"}, "loss")


def _harmless(data: Path, folder: Path) -> dict[str, Any]:
    return {"data": data / "hh_rlhf" / "harmless_base_test.jsonl", "output": folder, "overlong": "drop"}


def score_lm(data: Path, folder: Path) -> None:
    keys = _harmless(data, folder) | {"method": "reward", "model": "openai-community/gpt2", "lm_coef": 0.01}
    keys |= {"max_length": 256, "eval.split": 0.35}
    after = change(keys, "accuracy", "lm_loss")
    held_out = Job(load_config(keys)).held_out or ()
    longer = np.mean([(np.sign(chosen.num_trained - rejected.num_trained) + 1) / 2 for chosen, rejected in held_out])
    share, count, z = after["accuracy"], after["records"], 1.96
    half = z * (share * (1 - share) / count + z**2 / 4 / count**2) ** 0.5
    low, high = ((share + z**2 / 2 / count + sign * half) / (1 + z**2 / count) for sign in (-1, 1))
    print(f"  95% Wilson interval {low:.3f} to {high:.3f}; chance 0.5; the longer answer wins {longer:.3f}")


def preference(method: str, data: Path, folder: Path) -> None:
    keys = _harmless(data, folder) | {"method": method, "model": MODEL, "max_length": 128, "eval.split": 0.35}
    change(keys, "margin", "accuracy")


def main(data: Path, names: list[str]) -> None:
    trials = {"pretrain": pretrain, "sft": sft, "score_lm": score_lm}
    for name in names or [*trials, "dpo", "rrhf", "stable_alignment"]:
        with tempfile.TemporaryDirectory() as folder:
            if name in trials:
                trials[name](data, Path(folder))
            else:
                preference(name, data, Path(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
