"""The work that both sides do, as rows in layouts that both read."""

import json
import resource
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LEARNING_RATE = 1e-6
GROUP_SIZE = 8
ON_CPU = {"device": "cpu", "precision": "fp32"}

Row = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    method: str
    batch_size: int  # prompts, examples or pairs per optimizer step
    peer_micro_batches: tuple[int, ...]
    steps: int = 3
    max_new_tokens: int = 0  # in each turn
    turns: int = 1


WORKLOADS = {
    "long-answer": Workload("grpo", 2, (1, 2, 4), max_new_tokens=128),
    "long-prompt": Workload("grpo", 2, (1, 2, 4), max_new_tokens=32),
    "hybrid": Workload("grpo", 2, (1, 2, 4), max_new_tokens=64),
    "agent": Workload("grpo", 2, (1, 2), max_new_tokens=24, turns=4),
    "distill": Workload("distill", 8, (2, 8), max_new_tokens=128),
    "sft": Workload("sft", 8, (1, 2, 4)),
    "kto": Workload("kto", 8, (2, 4)),  # TRL's baseline needs two rows in a micro-batch
    "reward": Workload("reward", 8, (1, 2)),
    "dpo": Workload("dpo", 8, (1, 2)),
}


def model_of(name: str, folder: str) -> str:
    """The hybrid workload's is a random one of Qwen3.5's pattern, with MODEL's tokenizer. It is saved in `folder`."""
    if name != "hybrid":
        return MODEL
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.Qwen3_5TextConfig(
        **{"num_hidden_layers": 16, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 4},
        **{"hidden_size": 512, "intermediate_size": 1792, "vocab_size": len(tokenizer), "tie_word_embeddings": True},
        **{"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128},
        **{f"linear_num_{part}_heads": 8 for part in ("key", "value")},
        **{f"linear_{part}_head_dim": 64 for part in ("key", "value")},
        **{f"{token}_token_id": getattr(tokenizer, f"{token}_token_id") for token in ("bos", "eos", "pad")},
    )
    transformers.set_seed(0)
    for part in (transformers.Qwen3_5ForCausalLM(config), tokenizer):
        part.save_pretrained(folder)
    return folder


def rows(name: str, data: Path) -> list[Row]:
    workload = WORKLOADS[name]
    count = workload.steps * workload.batch_size
    if workload.method in ("reward", "dpo"):
        questions = _read(data / "qa_feedback" / "dev_feedback.jsonl")
        return [_pair(row) for row in questions if row["preference"][0]][:count]
    problems = _read(data / "gsm8k" / "train.jsonl")
    if workload.method in ("sft", "kto"):
        return [
            {"prompt": _turn("user", row["question"]), "completion": _turn("assistant", row["answer"])}
            | ({"label": index % 2 == 0} if workload.method == "kto" else {})
            for index, row in enumerate(problems[:count])
        ]
    worked = problems[: 3 if name == "long-prompt" else 1]
    examples = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in worked)
    form = "{question}" if name in ("long-answer", "distill") else "{examples}Question: {question}\nAnswer:"
    return [
        {"prompt": _turn("user", form.format(examples=examples, question=row["question"]))}
        for row in problems[10 : 10 + count]
    ]


def observer(data: Path) -> Callable[[str], str]:
    """What answers each of the agent's turns: the start of a worked example, chosen by a hash of the reply."""
    problems = _read(data / "gsm8k" / "train.jsonl")[:10]
    texts = [f"Question: {row['question']}\nAnswer: {row['answer']}"[:320] for row in problems]
    return lambda reply: texts[zlib.crc32(reply.encode()) % len(texts)]


def checksum_reward(completions: list[list[Row]], **_: Any) -> list[float]:
    """Varies within nearly every group, so neither side can skip an update."""
    return [sum(map(ord, completion[-1]["content"])) % 97 / 97 for completion in completions]


def report(seconds: list[float], completion_tokens: list[int], phases: Row | None = None) -> None:
    """Prints a side's result as the last line of its process."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result = {"seconds": seconds, "completion_tokens": completion_tokens, "peak_gib": peak / 2**30}
    print(json.dumps(result | {"phases": phases}))


def _read(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def _turn(role: str, text: str) -> list[Row]:
    return [{"role": role, "content": text}]


def _pair(row: Row) -> Row:
    passages = "\n\n".join(" ".join(passage) for passage in row["passages"][:2])
    better, worse = (1, 2) if row["preference"][0] == 1 else (2, 1)
    return {
        "prompt": _turn("user", f"{passages}\n\nQuestion: {row['question']}"),
        "chosen": _turn("assistant", row[f"prediction {better}"]),
        "rejected": _turn("assistant", row[f"prediction {worse}"]),
    }
