"""What a run on a GPU does to fit: gradient checkpointing, sharding and vLLM's share, or else a refusal."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from burnish.config.methods import Lora
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.model.adapters import resolved_lora
from burnish.model.memory import MemoryEstimate
from burnish.reporting.remedies import either

Changes = dict[str, Any]  # by dotted key

_VLLM_SHARE, _VLLM_RUNTIME = 0.4, 2**31  # beside the trainer; its activations and CUDA graphs
_FEWEST_TOKENS = 2048  # smaller micro-batches leave a GPU idle
_MOST_RANKS = 512
_USUAL_RESULT = 128  # tokens. A result is taken to be this long, or as long as a reply


@dataclass(frozen=True)
class Lengths:
    """In tokens. They differ only for episodes of several turns, which may in principle fill the model's context."""

    required: int  # a run that cannot hold such a sequence is refused
    planned: int
    longest: int

    @classmethod
    def of(cls, config: Config, longest: int, longest_row: int) -> "Lengths":
        if not config.interaction:
            return cls(longest, longest, longest)
        turn = config.rollout.max_new_tokens
        every_turn = longest_row + config.rollout.max_turns * (turn + max(turn, _USUAL_RESULT))
        planned = longest if config.max_length else min(longest, every_turn)
        return cls(min(longest, longest_row + turn), planned, longest)


@dataclass(frozen=True)
class MemoryPlanner:
    estimate: Callable[[Config], MemoryEstimate]
    lengths: Lengths
    samples: bool

    def choose(self, config: Config) -> tuple[Changes, str | None]:
        """The fastest settings that fit, among those that the user left open. If none does, also the refusal."""
        changes, memory = self._fastest(config)
        if shortage := self._shortage(config, memory):
            return changes, f"{shortage} {self._advice(config, memory)}"
        if self._has_vllm(config):
            changes["rollout.gpu_share"] = self._vllm_share(config, memory)
        return changes, None

    def _fastest(self, config: Config) -> tuple[Changes, MemoryEstimate]:
        """Or the smallest, if none has room to spare."""
        planned, tried = self.lengths.planned, list[tuple[Changes, MemoryEstimate]]()
        for changes in _candidates(config):
            try:
                memory = self.estimate(config.updated(changes))
            except InputError:
                if tried:  # not every model can be sharded
                    break
                raise
            if memory.micro_tokens(planned) >= max(planned, _FEWEST_TOKENS) and not self._shortage(config, memory):
                return changes, memory
            tried.append((changes, memory))
        return max(reversed(tried), key=lambda pair: (not self._shortage(config, pair[1]), pair[1].most_tokens))

    def _has_vllm(self, config: Config) -> bool:
        return self.samples and config.rollout.engine == "vllm" and not config.rollout.workers

    def _vllm_needs(self, config: Config, memory: MemoryEstimate) -> int:
        """It does not start unless its KV cache holds the longest sequence."""
        cache = self.lengths.longest * memory.cache_per_token * config.parallel.tensor * config.parallel.pipeline
        return (memory.sampler_weights + cache) // config.rollout.tensor + _VLLM_RUNTIME

    def _vllm_share(self, config: Config, memory: MemoryEstimate) -> float:
        enough = max(_VLLM_SHARE, math.ceil(125 * self._vllm_needs(config, memory) / memory.capacity) / 100)
        return config.rollout.gpu_share or min(enough, math.floor(100 * memory.sampling_room / memory.capacity) / 100)

    def _shortage(self, config: Config, memory: MemoryEstimate) -> str | None:
        tokens, gpu = self.lengths.required, f"the GPU's {_gib(memory.capacity)}"
        if memory.most_tokens < tokens:
            state, activations = memory.resident, tokens * memory.activations_per_token
            return (
                f"This run does not fit in {gpu}: a rank needs {_gib(state)} for its models and optimizers, "
                f"{_gib(activations)} for a sequence of {tokens:,} tokens, and some room to spare."
            )
        room = f"the trainer leaves {_gib(memory.sampling_room)} of {gpu}"
        if self._has_vllm(config):
            share, needed = self._vllm_share(config, memory), self._vllm_needs(config, memory)
            if not needed <= share * memory.capacity <= memory.sampling_room:
                given = f", rollout.gpu_share gives it {_gib(share * memory.capacity)}" * bool(config.rollout.gpu_share)
                return f"vLLM needs {_gib(needed)} for sequences of {self.lengths.longest:,} tokens{given}, and {room}."
        elif self.samples and not config.rollout.workers and memory.cache_tokens() < tokens:
            return f"The KV cache needs {_gib(tokens * memory.cache_per_token)} for one sequence, and {room}."
        return None

    def _advice(self, config: Config, memory: MemoryEstimate) -> str:
        """Each setting that it names has been planned, and fits."""
        layout, lora = config.parallel, {"lora": config.lora or resolved_lora(Lora(), None)}
        options: dict[str, Changes] = {
            "recompute=true": {"recompute": True},
            "parallel.shard=full": {"parallel.shard": "full"},
            "rollout.gpu_share=null": {"rollout.gpu_share": None},
            "lora={}": lora,
            "parallel.offload=optimizer": {"parallel.offload": [*layout.offload, "optimizer"]},
        }
        if self._has_vllm(config) and not (config.rollout.gpu_share or config.rollout.python):
            options["rollout.engine=builtin"] = {"rollout.engine": "builtin"}
        if config.from_scratch:
            del options["lora={}"]
        fitting = [name for name, changes in options.items() if self._fits(config.updated(changes))]
        can_quantize = config.rollout.engine != "vllm" and not (config.from_scratch or fitting)
        if can_quantize and self._fits(config.updated(lora | {"quantize": "nf4"})):
            fitting.append("quantize=nf4" if config.lora else "lora={} quantize=nf4")
        counts = (2**power for power in range(layout.data.bit_length(), _MOST_RANKS.bit_length()))
        spread = config.updated({"parallel.shard": "full"})
        if count := next((n for n in counts if self._fits(spread.updated({"parallel.data": n}))), None):
            fitting.append(f"parallel.data={count} parallel.shard=full")
        for shorter in (2**power for power in range((self.lengths.longest - 1).bit_length() - 1, 9, -1)):
            if not replace(self, lengths=Lengths(shorter, shorter, shorter))._shortage(config, memory):
                fitting.append(f"max_length={shorter}")
                break
        if not fitting:
            return "Divide the model among more devices, with parallel.tensor or parallel.pipeline."
        return f"It fits with {either(dict.fromkeys(fitting, True))}."

    def _fits(self, config: Config) -> bool:
        try:
            return not self._shortage(config, self._fastest(config)[1])
        except InputError:  # the model does not take these settings
            return False


def _candidates(config: Config) -> Iterator[Changes]:
    """From the fastest to the smallest. Sharding the optimizer costs little, and sharding the weights most."""
    layout = config.parallel
    is_open = layout.data > 1 and layout.shard == "none" and not config.was_given("parallel.shard")
    for shard in ("none", "optimizer", "full") if is_open else (layout.shard,):
        yield {"parallel.shard": shard, "recompute": config.recompute}
        if not (config.recompute or config.was_given("recompute") or (is_open and shard == "none")):
            yield {"parallel.shard": shard, "recompute": True}


def _gib(size: float) -> str:
    return f"{max(0, size) / 2**30:.1f} GiB"
