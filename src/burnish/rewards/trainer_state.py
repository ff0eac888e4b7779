"""What a reward function is told of the run, under the names of Transformers' `TrainerState`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.observe.logs import StepLog


@dataclass(frozen=True)
class TrainerState:
    """The defaults hold outside training."""

    global_step: int = 0  # optimizer steps that the sampling policy had taken
    max_steps: int = 1
    steps_per_epoch: int = 1
    train_batch_size: int | None = None  # completions per step
    logging_steps: int = 1
    eval_steps: int = 0
    save_steps: int = 0
    is_world_process_zero: bool = True
    metrics_file: Path | None = None

    @property
    def epoch(self) -> float:
        return self.global_step / self.steps_per_epoch

    @property
    def num_train_epochs(self) -> int:
        return math.ceil(self.max_steps / self.steps_per_epoch)

    @property
    def is_local_process_zero(self) -> bool:
        return self.is_world_process_zero

    @property
    def log_history(self) -> list[dict[str, Any]]:
        """Read on demand, so that it is not sent to rollout workers with every request."""
        lines = StepLog(self.metrics_file).read() if self.metrics_file else []
        return [line for line in lines if line["step"] <= self.global_step]

    @property
    def num_input_tokens_seen(self) -> int:
        return sum(line["tokens"] for line in self.log_history)
