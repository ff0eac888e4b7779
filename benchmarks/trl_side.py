"""Runs one workload with TRL: `trl_side.py WORKLOAD DATA MICRO_BATCH STEPS`."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from workloads import (
    GROUP_SIZE,
    LEARNING_RATE,
    TEACHER,
    WORKLOADS,
    Workload,
    checksum_reward,
    model_of,
    observer,
    report,
    rows,
)


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def common_settings(output: str, steps: int, per_step: int, micro_batch: int) -> dict[str, Any]:
    return {
        "output_dir": output,
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_steps": steps,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": per_step // micro_batch,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def agent_trainer(parts: dict[str, Any], settings: dict[str, Any], workload: Workload, data: Path) -> Any:
    """Takes every reply for a call of one tool, whatever the template. `sampled` has each turn's token count."""
    from trl.trainer import grpo_trainer

    def observe(reply: str) -> str:
        """Answers.

        Args:
            reply: What the model said.
        """
        return observation(reply)

    def parse_response(tokenizer: Any, ids: list[int], **_: Any) -> dict[str, Any]:
        text = tokenizer.decode(ids, skip_special_tokens=True)
        call = {"type": "function", "function": {"name": "observe", "arguments": {"reply": text}}}
        return {"role": "assistant", "content": text, "tool_calls": [call]}

    class Trainer(trl.GRPOTrainer):
        def _generate_single_turn(self, *arguments: Any, **named: Any) -> Any:
            result = super()._generate_single_turn(*arguments, **named)
            self.sampled.append(sum(map(len, result[0])))
            return result

    observation, tokenizer = observer(data), AutoTokenizer.from_pretrained(parts["model"], padding_side="left")
    tokenizer.response_template, grpo_trainer.parse_response = {"fields": {}}, parse_response
    grpo_trainer.supports_tool_calling = grpo_trainer.is_chat_template_prefix_preserving = lambda _: True
    turns = {"max_completion_length": 2048, "max_tool_calling_iterations": workload.turns - 1}
    config = trl.GRPOConfig(**settings | turns, generation_kwargs={"max_new_tokens": workload.max_new_tokens})
    trainer = Trainer(**parts, args=config, processing_class=tokenizer, tools=[observe])
    trainer.sampled = []
    return trainer


def main(name: str, data: Path, micro_batch: int, steps: int, output: str) -> None:
    workload = WORKLOADS[name]
    per_step = workload.batch_size * (GROUP_SIZE if workload.method == "grpo" else 1)
    settings = common_settings(output, steps, per_step, micro_batch)
    stopwatch = Stopwatch()
    completion_tokens: list[int] = []
    model = model_of(name, f"{output}/start")
    parts = {"model": model, "train_dataset": Dataset.from_list(rows(name, data)), "callbacks": [stopwatch]}

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        # With tools, those ids include the results.
        turns = trainer.sampled[-workload.turns :] if workload.turns > 1 else map(len, completion_ids)
        completion_tokens.append(sum(turns))
        return checksum_reward(completions)

    if workload.method == "grpo":
        settings |= {"num_generations": GROUP_SIZE, "max_completion_length": workload.max_new_tokens}
        settings |= {"temperature": 1.0, "beta": 0.0, "shuffle_dataset": False}
        if workload.turns > 1:
            trainer = agent_trainer(parts | {"reward_funcs": reward}, settings, workload, data)
        else:
            trainer = trl.GRPOTrainer(**parts, args=trl.GRPOConfig(**settings), reward_funcs=reward)
    elif workload.method == "distill":
        config = trl.DistillationConfig(
            **settings,
            teacher_model_init_kwargs={"dtype": "float32"},
            max_completion_length=workload.max_new_tokens,
            temperature=1.0,
            beta=1.0,
            shuffle_dataset=False,
        )
        trainer = trl.DistillationTrainer(**parts, teacher_model=TEACHER, args=config)
        sample = trainer._generate_and_score_completions

        def sample_and_count(inputs: Any) -> Any:
            batch = sample(inputs)
            completion_tokens.append(int(batch["completion_mask"].sum()))
            return batch

        trainer._generate_and_score_completions = sample_and_count
    else:
        kind = {"sft": "SFT", "kto": "KTO", "reward": "Reward", "dpo": "DPO"}[workload.method]
        config = getattr(trl, f"{kind}Config")(**settings, max_length=None)
        trainer = getattr(trl, f"{kind}Trainer")(**parts, args=config)
    trainer.train()
    report(stopwatch.seconds, completion_tokens)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), folder)
