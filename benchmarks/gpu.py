"""Benchmarks Qwen-shaped models with random weights on one GPU, each side in its own process. Needs no network."""

import argparse
import json
import multiprocessing
import random
import resource
import string
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from workloads import checksum_reward

LEARNING_RATE = 1e-6
TEMPLATE = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"

Steps = list[tuple[float, int]]  # seconds, and the tokens that were sampled or trained on


@dataclass(frozen=True)
class Shape:
    name: str
    kind: str
    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int
    tied: bool
    head_dim: int = 128

    @property
    def layer_weights(self) -> int:
        return self.width * (2 * (self.heads + self.key_heads) * self.head_dim + 3 * self.inner)


@dataclass(frozen=True)
class Job:
    name: str
    shape: Shape
    prompts: int  # per step
    prompt_tokens: int
    answer_tokens: int  # in each turn
    group_size: int = 1
    turns: int = 1
    observation_tokens: int = 0  # between turns
    steps: int = 4
    device: str = "cuda"
    micro_batch: int = 8  # of the other sides

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def step_tokens(self) -> int:
        return self.prompts * self.group_size * self.turns * self.answer_tokens

    @property
    def longest(self) -> int:
        between = 1 + self.observation_tokens  # the template closes each turn with one token
        return self.prompt_tokens + self.turns * self.answer_tokens + (self.turns - 1) * between

    def shrunk(self) -> "Job":
        shape = Shape("tiny", self.shape.kind, 2, 64, 128, 4, 2, 512, self.shape.tied, head_dim=16)
        lengths = {"prompt_tokens": 12, "answer_tokens": 8, "observation_tokens": min(5, self.observation_tokens)}
        return replace(self, shape=shape, prompts=2, device="cpu", **lengths)


SMALL = Shape("Qwen3-0.6B", "qwen3", 28, 1024, 3072, 16, 8, 151936, True)
JOBS = {
    "decode": Job("decode", SMALL, 8, 512, 512, group_size=8),
    "grpo": Job("grpo", SMALL, 8, 512, 512, group_size=8),
    "agent": Job("agent", SMALL, 8, 512, 64, group_size=8, turns=4, observation_tokens=128),
    "sft": Job("sft", Shape("Qwen2.5-3B", "qwen2", 36, 2048, 11008, 16, 2, 151936, True), 32, 64, 1984),
    "lora": Job("lora", Shape("Qwen2.5-7B", "qwen2", 28, 3584, 18944, 28, 4, 152064, False), 16, 64, 1984),
}


@dataclass(frozen=True)
class Result:
    seconds: float  # per step, without the first
    peak_gib: float


def make_model(job: Job, folder: Path) -> None:
    """With no merges, a letter is one token, so a text has the same length on every side."""
    shape, pieces = job.shape, ["<pad>", "<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"t{index}" for index in range(len(pieces), shape.vocabulary)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=TEMPLATE, pad_token=pieces[0], eos_token=pieces[1]
    ).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        shape.kind,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        head_dim=shape.head_dim,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        pad_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    with torch.device(job.device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def rows(job: Job) -> list[dict[str, Any]]:
    letters = random.Random(0)

    def turn(role: str, tokens: int) -> list[dict[str, str]]:
        return [{"role": role, "content": "".join(letters.choices(string.ascii_letters, k=tokens))}]

    prompts = [{"prompt": turn("user", job.prompt_tokens)} for _ in range(job.steps * job.prompts)]
    if job.group_size > 1:
        return prompts
    return [row | {"completion": turn("assistant", job.answer_tokens - 1)} for row in prompts]  # and the stop token


def observation(job: Job, reply: str) -> str:
    """It differs from episode to episode, as a tool's result would."""
    return "".join(random.Random(reply).choices(string.ascii_letters, k=job.observation_tokens))


def decoding_side(job: Job, model: Path, output: str) -> Steps:
    """Decoding alone: the time of whole completions, less that of their first tokens, which is the prefill's."""
    import burnish

    texts, steps = [row["prompt"][0]["content"] for row in rows(job)], []
    with burnish.Engine(model=str(model), device=job.device, precision="bf16" if job.on_gpu else "fp32") as engine:
        for first in range(0, len(texts), job.prompts):
            times = [now(job)]
            for tokens in (1, job.answer_tokens):
                settings = {"group_size": job.group_size, "min_new_tokens": tokens, "max_new_tokens": tokens}
                groups = engine.sample(texts[first : first + job.prompts], **settings)
                times.append(now(job))
            prefill, whole = (end - start for start, end in pairwise(times))
            steps.append((whole - prefill, sum(sequence.num_trained for group in groups for sequence in group)))
    return steps


def burnish_side(job: Job, model: Path, output: str) -> Steps:
    import burnish

    class Observer(burnish.Env):
        def step(self, reply: str) -> burnish.Step:
            return burnish.Step(observation(job, reply))

    lengths = {"max_new_tokens": job.answer_tokens, "min_new_tokens": job.answer_tokens}
    grpo = {"method": "grpo", "reward": checksum_reward, "rollout": {"group_size": job.group_size, **lengths}}
    keys: dict[str, dict[str, Any]] = {
        "grpo": grpo,
        "agent": grpo | {"env": Observer, "rollout.max_turns": job.turns},
        "sft": {"method": "sft"},
        "lora": {"method": "sft", "lora": {"rank": 16, "targets": "all-linear"}},
    }
    outcome = burnish.train(
        model=str(model),
        data=rows(job),
        output=output,
        steps=job.steps,
        batch_size=job.prompts,
        max_length=job.longest,
        shuffle=False,
        save=False,
        device=job.device,
        precision="bf16" if job.on_gpu else "fp32",
        optim={"lr": LEARNING_RATE},
        **keys[job.name],
    )
    if job.group_size > 1:
        return [(line["seconds"], line["completion_tokens"]) for line in outcome.metrics]
    return [(line["seconds"], line["tokens"] - job.prompts * job.prompt_tokens) for line in outcome.metrics]


def plain_side(job: Job, model: Path, output: str) -> Steps:
    """GRPO as one would first write it. As in Burnish, the weights are float32 and a GPU computes in bf16."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(job.device)
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
    autocast = torch.autocast(job.device, torch.bfloat16, enabled=job.on_gpu)
    texts, new, steps = [row["prompt"][0]["content"] for row in rows(job)], job.answer_tokens, []

    def encoded(texts: list[str]) -> torch.Tensor:
        return tokenizer(texts, return_tensors="pt").input_ids.to(job.device)

    for first in range(0, len(texts), job.prompts):
        start = now(job)
        ids = encoded(texts[first : first + job.prompts]).repeat_interleave(job.group_size, 0)
        settings = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": True, "top_k": 0}
        places, replies = list[int](), list[str]()  # of the sampled tokens
        for turn in range(job.turns):
            if turn:
                ids = torch.cat([ids, encoded([tokenizer.eos_token + observation(job, text) for text in replies])], 1)
            with autocast:
                ids = network.generate(ids, attention_mask=torch.ones_like(ids), **settings)
            places += range(ids.shape[1] - new, ids.shape[1])
            replies = tokenizer.batch_decode(ids[:, -new:])
        sampled = torch.tensor(places, device=job.device)
        answers, completions = ids[:, sampled], [[{"content": text}] for text in replies]
        rewards = torch.tensor(checksum_reward(completions), device=job.device).view(job.prompts, -1)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        for part, weights in zip(ids.split(job.micro_batch), advantages.view(-1).split(job.micro_batch), strict=True):
            with autocast:
                logits = network(part[:, :-1], logits_to_keep=sampled - 1, use_cache=False).logits
            logprobs = logits.float().log_softmax(-1).gather(2, part[:, sampled, None])[..., 0]
            (-(weights[:, None] * logprobs).sum() / answers.numel()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.append((now(job) - start, answers.numel()))
    return steps


def trl_side(job: Job, model: Path, output: str, **changes: Any) -> Steps:
    import trl
    from datasets import Dataset

    times: list[float] = []
    tokens: list[int] = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(now(job))

        on_train_begin = on_step_end

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return checksum_reward(completions)

    config = trl.GRPOConfig(
        output_dir=output,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not job.on_gpu,
        bf16=job.on_gpu,
        gradient_checkpointing=False,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=job.steps,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=job.prompts * job.group_size // job.micro_batch,
        num_generations=job.group_size,
        max_completion_length=job.answer_tokens,
        beta=0.0,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"generation_kwargs": {"min_new_tokens": job.answer_tokens}} | changes,
    )
    data = Dataset.from_list(rows(job))
    trl.GRPOTrainer(str(model), reward_funcs=reward, args=config, train_dataset=data, callbacks=[Stopwatch()]).train()
    return [(end - start, count) for (start, end), count in zip(pairwise(times), tokens, strict=True)]


def trl_vllm_side(job: Job, model: Path, output: str) -> Steps:
    vllm = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": job.longest}
    return trl_side(job, model, output, **vllm, generation_kwargs={"min_tokens": job.answer_tokens})


def now(job: Job) -> float:
    if job.on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure(side: Callable[[Job, Path, str], Steps], job: Job, model: Path) -> Result:
    with tempfile.TemporaryDirectory() as output:
        seconds, tokens = zip(*side(job, model, output), strict=True)
        phases = seconds_by_phase(Path(output)) if side is burnish_side else {}
    print(f"{job.name}, {side.__name__}: steps of {[round(step, 3) for step in seconds]} s", phases, file=sys.stderr)
    if set(tokens) != {job.step_tokens}:
        raise RuntimeError(f"{side.__name__} had steps of {tokens} tokens, not {job.step_tokens}")
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if job.on_gpu else resident
    return Result(fmean(seconds[1:]), peak / 2**30)


def seconds_by_phase(output: Path) -> dict[str, list[float]]:
    phases: dict[str, list[float]] = {}
    for event in json.loads((output / "trace.json").read_text()):
        if event.get("dur"):
            phases.setdefault(event["name"], []).append(round(event["dur"] / 1e6, 4))
    return phases


def decoding_bytes(job: Job) -> int:
    """The least that decoding reads, in bf16: for each token the weights, each prompt once, and each completion."""
    shape, steps = job.shape, job.answer_tokens - 1  # the first token comes from the prompt's pass
    weights = shape.layers * shape.layer_weights + shape.width * shape.vocabulary
    cached_tokens = job.prompts * (job.prompt_tokens + job.group_size * (steps - 1) / 2)  # on average
    return int(2 * steps * (weights + cached_tokens * 2 * shape.layers * shape.key_heads * shape.head_dim))


def step_flops(job: Job) -> int:
    """Forward and backward products of full training. Attention counts its causal half, and recomputation nothing."""
    shape, length = job.shape, job.prompt_tokens + job.answer_tokens - 1  # the last token predicts nothing
    layers = shape.layers * (shape.layer_weights + shape.heads * shape.head_dim * length)
    return 6 * job.prompts * (length * layers + job.answer_tokens * shape.width * shape.vocabulary)


def limits(job: Job) -> tuple[str, float, float]:
    """The device's name, its most FLOPs per second on large products, and the bytes per second that a copy moves."""
    rates, repeats = [], 50
    for size in (4096, 8192, 16384) if job.on_gpu else (256,):
        left, right = torch.randn(2, size, size, device=job.device, dtype=torch.bfloat16 if job.on_gpu else None)
        product = left @ right.T
        start = now(job)
        for _ in range(repeats):
            torch.mm(left, right.T, out=product)
        rates.append(repeats * 2 * size**3 / (now(job) - start))
    source, target = torch.randn(2, 2**28 if job.on_gpu else 2**16, device=job.device)
    start = now(job)
    for _ in range(repeats):
        target.copy_(source)
    bandwidth = repeats * 2 * source.nbytes / (now(job) - start)
    return torch.cuda.get_device_name() if job.on_gpu else "CPU", max(rates), bandwidth


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, whose output goes to stderr."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _print_to_stderr) as pool:
        return pool.submit(function, *arguments).result()


def _print_to_stderr() -> None:
    sys.stdout = sys.stderr


def sides_of(job: Job) -> dict[str, Callable[[Job, Path, str], Steps]]:
    if job.name == "decode":
        return {"Burnish": decoding_side}
    sides: dict[str, Callable[[Job, Path, str], Steps]] = {"Burnish": burnish_side}
    if job.name == "grpo" and find_spec("trl"):
        sides[f"TRL {version('trl')}"] = trl_side
        if job.on_gpu and find_spec("vllm"):
            sides[f"TRL with vLLM {version('vllm')}"] = trl_vllm_side
    return sides | ({"Transformers loop": plain_side} if job.group_size > 1 else {})


def compare(job: Job) -> Iterator[tuple[str, Result | None]]:
    """Each side as it ends, Burnish's first. None is for one that failed, as when memory runs out."""
    with tempfile.TemporaryDirectory() as folder:
        apart(make_model, job, Path(folder))
        for name, side in sides_of(job).items():
            try:
                result = apart(measure, side, job, Path(folder))
            except Exception as error:  # the other sides are still worth having
                print(f"{name} failed at {job.name}: {error.__cause__ or error}", file=sys.stderr)
                result = None
            yield name, result


def table_row(job: Job, side: str, result: Result | None, ours: Result | None) -> str:
    cells = ["failed", "", "", "", ""]
    if result:
        cells[:3] = f"{result.seconds:.3f}", f"{job.step_tokens / result.seconds:.0f}", f"{result.peak_gib:.2f}"
    if result and ours and result is not ours:
        cells[3:] = f"{result.seconds / ours.seconds:.2f}x", f"{ours.peak_gib / result.peak_gib:.2f}x"
    return f"| {job.name}, {job.shape.name} | {side} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peak-tflops", type=float, help="the data sheet's dense bf16 figure, without sparsity")
    parser.add_argument("--steps", type=int, default=Job.steps, help="the first is left out")
    parser.add_argument("--micro-batch", type=int, choices=(1, 2, 4, 8, 16), default=8, help="of the other sides")
    parser.add_argument("--tiny", action="store_true", help="a tiny shape on the CPU, to check the script")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since the first is left out")
    if not options.tiny and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --tiny runs on the CPU")
    jobs = [replace(JOBS[name], steps=options.steps, micro_batch=options.micro_batch) for name in options.workloads]
    jobs = [job.shrunk() for job in jobs] if options.tiny else jobs

    device, matmul, bandwidth = apart(limits, jobs[0])
    print(f"{device}; torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Workload | Side | Seconds a step | Answer tokens/s | Peak GiB | Burnish's speed | Burnish's memory |")
    print("|---|---|---|---|---|---|---|", flush=True)
    results: dict[Job, dict[str, Result | None]] = {job: {} for job in jobs}
    for job, sides in results.items():
        for side, result in compare(job):
            sides[side] = result
            print(table_row(job, side, result, sides["Burnish"]), flush=True)
    for job, sides in results.items():
        if job.name == "decode" and sides["Burnish"]:
            seconds = sides["Burnish"].seconds
            rate = decoding_bytes(job) / seconds
            measured = f"{rate / bandwidth:.1%} of a copy's {bandwidth / 1e9:.4g}"
            print(f"\nDecoding: {seconds:.3f} s a step, {rate / 1e9:.4g} GB/s, {measured}.")
        if job.name == "sft" and sides["Burnish"]:
            rate = step_flops(job) / sides["Burnish"].seconds
            sheet = f", and {rate / 1e12 / options.peak_tflops:.1%} of the data sheet's" if options.peak_tflops else ""
            measured = f"{rate / matmul:.1%} of the best matmul's {matmul / 1e12:.4g}"
            print(f"\nSFT: {rate / 1e12:.4g} TFLOP/s, {measured}{sheet}.")
    sys.exit(not all(result for sides in results.values() for result in sides.values()))


if __name__ == "__main__":
    main()
