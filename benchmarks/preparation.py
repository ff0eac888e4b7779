"""How long 50,000 chats take to become tokens, beside TRL's `SFTTrainer`: `preparation.py DATA`."""

import json
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers
from side_by_side import run
from workloads import MODEL

CHATS = 50_000
MAX_LENGTH = 2048


def exchanges(data: Path) -> list[tuple[str, str]]:
    def read(name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (data / name).read_text(encoding="utf-8").splitlines()]

    tasks = read("self_instruct/instruction_input_output.jsonl")
    chats = read("llama_factory/kto_en_demo.jsonl")
    return [
        *((row["question"], row["answer"]) for row in read("gsm8k/train.jsonl")),
        *((f"{row['instruction']}\n\n{row['input']}".strip(), row["output"]) for row in tasks),
        *((row["messages"][0]["content"], row["messages"][1]["content"]) for row in chats),
    ]


def write_chats(file: Path, pool: list[tuple[str, str]], count: int) -> None:
    """Each has one to four real exchanges, and no two are the same."""
    generator, chats = random.Random(0), dict[tuple[int, ...], None]()
    while len(chats) < count:
        chats[tuple(generator.sample(range(len(pool)), generator.randint(1, 4)))] = None
    with file.open("w", encoding="utf-8") as out:
        for chat in chats:
            turns = [turn for index in chat for turn in zip(("user", "assistant"), pool[index], strict=True)]
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=out)


def burnish_side(model: str, file: str) -> tuple[float, int]:
    from burnish.config.loading import load_config
    from burnish.training.job import Job

    start = begin()
    job = Job(load_config({"method": "sft", "model": model, "data": file, "max_length": MAX_LENGTH}))
    return time.perf_counter() - start, int(job.data.column("tokens").sum())


def trl_side(model: str, file: str, processes: int | None) -> tuple[float, int]:
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    settings = {"max_length": MAX_LENGTH, "dataset_num_proc": processes, "use_cpu": True, "bf16": False}
    arguments = SFTConfig(str(Path(model, "output")), report_to="none", **settings)
    start = begin()
    trainer = SFTTrainer(network, arguments, train_dataset=load_dataset("json", data_files=file, split="train"))
    seconds = time.perf_counter() - start
    return seconds, sum(min(len(ids), MAX_LENGTH) for ids in trainer.train_dataset["input_ids"])


def peak_mib() -> float:
    """Of the largest process."""
    return max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) / 2**10


def begin() -> float:
    """Importing is not counted on either side."""
    AT_START["mib"] = peak_mib()
    return time.perf_counter()


AT_START: dict[str, float] = {}


def measure(side: str, model: str, file: str, cache: str) -> dict[str, float]:
    os.environ |= {"XDG_CACHE_HOME": cache, "HF_DATASETS_CACHE": cache, "HF_HUB_OFFLINE": "1"}
    if side == "burnish":
        seconds, tokens = burnish_side(model, file)
    else:
        seconds, tokens = trl_side(model, file, int(side) if int(side) > 1 else None)
    return {"seconds": seconds, "tokens": tokens, "mib": peak_mib() - AT_START["mib"]}


def main(data: Path, folder: Path) -> None:
    model, pool, cores = folder / "model", exchanges(data), len(os.sched_getaffinity(0))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=49152, **sizes)).save_pretrained(model)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    for count in (CHATS // 10, CHATS):
        write_chats(folder / f"{count}.jsonl", pool, count)
    trials = [
        ("TRL, 1 process", "1", CHATS),
        (f"TRL, {cores} processes", str(cores), CHATS),
        (f"TRL, {cores} processes, second start", str(cores), CHATS),
        ("Burnish", "burnish", CHATS),
        ("Burnish, second start", "burnish", CHATS),
        ("Burnish", "burnish", CHATS // 10),
    ]
    print("| Side | Chats | Tokens | Seconds | Memory added |\n|---|---|---|---|---|")
    for label, side, count in trials:
        own = run("preparation.py", side, model, folder / f"{count}.jsonl", folder / f"cache-{side}")
        assert own
        print(f"| {label} | {count:,} | {own['tokens']:,} | {own['seconds']:.2f} | {own['mib']:.0f} MiB |", flush=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        print(json.dumps(measure(*sys.argv[1:])))
    else:
        with tempfile.TemporaryDirectory() as name:
            main(Path(sys.argv[1]), Path(name))
