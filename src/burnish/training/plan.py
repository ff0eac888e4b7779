"""The choices that need the data and the hardware. A run stores them, so that it resumes with the same."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from burnish.config.methods import IMPORTANCE_KEYS
from burnish.config.online import PRESETS
from burnish.config.schema import Config
from burnish.config.sections import LossScale
from burnish.data.dataset import Dataset
from burnish.model.hardware import Hardware
from burnish.model.memory import MemoryEstimate
from burnish.observe.terminal import logger
from burnish.parallel.mesh import current_mesh
from burnish.training.memory_plan import Changes, Lengths, MemoryPlanner


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    memory: MemoryEstimate
    lengths: Lengths
    batch_size: int
    micro_tokens: int
    cache_tokens: int | None  # of the KV cache. None where the trainer does not sample
    trusts_samples: bool  # the dummy backend's are random, so no group is skipped or sampled again
    choices: Changes  # what makes the run fit on a GPU
    refusal: str | None  # if nothing does

    @property
    def longest(self) -> int:
        """The most tokens that a sequence may have."""
        return self.lengths.longest

    def settings(self) -> dict[str, Any]:
        """As the keys that would have asked for them."""
        return {"precision": self.hardware.precision, "batch_size": self.batch_size, **self._memory_settings()}

    def _memory_settings(self) -> Changes:
        kv_cache = {"rollout.cache_tokens": self.cache_tokens} if self.cache_tokens else {}
        return {"micro_tokens": self.micro_tokens, **self.choices, **kv_cache}

    @property
    def _sizes(self) -> tuple[int, int]:
        return max(self.micro_tokens, min(self.lengths.planned, self._most_tokens)), self.cache_tokens or 0

    @property
    def _most_tokens(self) -> int:
        """Of a sequence that the run can train on."""
        return max(self.lengths.required, self.memory.most_tokens)

    def memory_table(self) -> dict[str, int]:
        return self.memory.table(*self._sizes)

    @property
    def peak_memory(self) -> int:
        return self.memory.peak(*self._sizes)

    def summary(self) -> str:
        settings = " ".join(f"{key}={value}".lower() for key, value in self._memory_settings().items())
        limit = f" Sequences of up to {self._most_tokens:,} tokens fit." * (self._most_tokens < self.longest)
        size = f"{self.peak_memory / 2**30:.1f} of {self.memory.capacity / 2**30:.1f} GiB"
        return f"Memory plan: {settings}, for up to {size} on a rank.{limit}"


def plan(config: Config, data: Dataset[Any], hardware: Hardware, planner: MemoryPlanner, *, training: bool) -> Plan:
    """Every rank gets the first one's choices."""
    world, lengths, is_gpu = current_mesh().world, planner.lengths, hardware.device.type == "cuda"
    choices, refusal = world.once(lambda: planner.choose(config)) if is_gpu and training else ({}, None)
    memory = planner.estimate(config := config.updated(choices))
    budgets = world.once(lambda: (memory.micro_tokens(lengths.planned), memory.cache_tokens()))
    samples_here = planner.samples and not config.rollout.has_own_model  # a worker sizes its KV cache
    _note_idle_settings(config, hardware)
    return Plan(
        hardware,
        memory,
        lengths,
        batch_size=_records_in(config.batch_tokens, data) if config.batch_tokens else config.batch_size,
        micro_tokens=config.micro_tokens or budgets[0],
        cache_tokens=config.rollout.cache_tokens or (budgets[1] if samples_here else None),
        trusts_samples=config.rollout.engine != "dummy",
        choices=choices,
        refusal=refusal,
    )


def _records_in(tokens: int, data: Dataset[Any]) -> int:
    """On average, judged by up to a thousand records of each source."""
    total = weights = 0.0
    for part in data.parts:
        some = part.index["tokens"][:: -(-len(part.records) // 1000)]
        weight = part.source.weight or len(part.records)
        total += weight * int(some.sum()) / len(some)
        weights += weight
    count = max(1, round(tokens * weights / total))
    logger.info(f"batch_tokens makes a step {count} records.")
    return count


def _note_idle_settings(config: Config, hardware: Hardware) -> None:
    layout, device = config.parallel, hardware.device.type
    sets_loss_scale = any(optim.loss_scale != LossScale() for optim in (config.optim, config.critic.optim))
    idle = {
        "tf32 is for CUDA devices": config.tf32 and device != "cuda",
        "parallel.offload moves things to the host, where they are already": layout.offload and device == "cpu",
        "parallel.shard needs several data ranks to shard over": layout.shard != "none" and layout.data == 1,
        "loss_scale is for fp16": hardware.precision != "fp16" and sets_loss_scale,
    }
    for reason in [*config.idle_settings(), *(reason for reason, applies in idle.items() if applies)]:
        logger.info(f"{reason}, so it changes nothing in this run.")


def note_rl_surprises(config: Config, tight_prompts: int, total_steps: int, *, training: bool) -> None:
    """`tight_prompts` leave no room for a whole completion."""
    rl, rollout = config.rl, config.rollout
    if tight_prompts:
        logger.info(
            f"{tight_prompts} prompts leave less than rollout.max_new_tokens within max_length, so they end there."
        )
    if rl.refill and config.epochs and training:
        logger.info("Dynamic sampling draws further prompts, so epochs sets only the number of steps.")
    if rollout.max_staleness and not rollout.lead:
        logger.info("One rollout batch uses up rollout.max_staleness, so the workers and the trainer take turns.")
    if not (config.sampler_differs or rollout.lead) and (unused := [*filter(config.is_set, IMPORTANCE_KEYS)]):
        logger.info(f"The sampler computes what the trainer does, so {', '.join(unused)} changes nothing in this run.")
    if rollout.engine == "dummy":
        logger.info("The dummy engine writes random tokens, and every group is trained on. The run learns nothing.")
    if config.method == "grpo" and rl.kl_in == "reward" and not config.kl:
        logger.info("kl is 0, so there is no KL term for rl.kl_in to place.")
    if changed := [key for key, value in PRESETS.get(rl.preset or "", {}).items() if attrgetter(key)(config) != value]:
        logger.info(f"Your own {', '.join(changed)} replace those of the preset {rl.preset}.")
    if training and config.critic.head_start >= total_steps:
        logger.info("critic.head_start covers the whole run, so the policy will not change.")
