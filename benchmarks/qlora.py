"""LoRA and QLoRA on the same few steps of SFT, with held-out loss and peak memory: `qlora.py DATA`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import ON_CPU, TEACHER


def measure(label: str, quantize: str | None, data: Path, folder: Path) -> None:
    """In a process of its own, which records its peak in the trace. Loading counts."""
    keys = {"method": "sft", "model": TEACHER, "lora": {}, "quantize": quantize, "output": str(folder / label)}
    keys |= {"data": str(data / "gsm8k" / "train.jsonl"), "eval_data": str(data / "gsm8k" / "test.jsonl")}
    keys |= {"steps": 4, "batch_size": 2, "optim.lr": 5e-4, "eval.limit": 8, "micro_tokens": 256, **ON_CPU}
    (file := folder / "config.json").write_text(json.dumps(keys))
    subprocess.run([sys.executable, "-m", "burnish", "train", file], check=True, stdout=subprocess.DEVNULL)
    peak = max(event["args"].get("peak_mib", 0) for event in json.loads((folder / label / "trace.json").read_text()))
    before, after = (json.loads(line)["loss"] for line in (folder / label / "eval.jsonl").read_text().splitlines())
    print(f"| {label} | {before:.3f} | {after:.3f} | {peak:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    print("| Run | Held-out loss before | After | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        for label, quantize in {"LoRA": None, "QLoRA": "nf4"}.items():
            measure(label, quantize, Path(sys.argv[1]), Path(name))
