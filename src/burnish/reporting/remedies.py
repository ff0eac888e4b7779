"""The settings that would save time or memory. None is named that the run has already, or that its method refuses."""

from collections.abc import Mapping

from burnish.config.schema import Config


def time_advice(config: Config, phase: str) -> str:
    """For a run whose trainer spends most of its time in this phase of the timeline."""
    rollout, layout = config.rollout, config.parallel
    more_ranks = "more devices with parallel.data"
    remedies: dict[str, dict[str, object]] = {
        "sample": {
            "rollout.workers with rollout.max_staleness=1": not rollout.workers,
            "rollout.engine=vllm on a GPU": rollout.engine == "builtin",
            "a lower rollout.max_new_tokens": True,
        },
        "score": {
            "rollout.workers with rollout.max_staleness=1, which score while the trainer learns": not rollout.workers,
            "a faster reward": True,
        },
        "sync": {"lora={}, which sends only the adapter": not config.lora, "a higher rollout.steps_per_round": True},
        "infer": {"kl=0, which needs no reference": config.kl, more_ranks: True},
        "train": {"recompute=false": config.recompute, "a higher micro_tokens": True, more_ranks: True},
        "update": {"a higher batch_size": True, "parallel.shard=optimizer": layout.data > 1 and layout.shard == "none"},
        "evaluate": {
            "a higher eval.every": config.eval.every,
            "a higher eval.every_epochs": config.eval.every_epochs,
            "fewer rows with eval.limit": True,
        },
        "save": {
            "a higher checkpoint.every": config.checkpoint.every,
            "a higher checkpoint.every_epochs": config.checkpoint.every_epochs,
            "a faster disk": True,
        },
    }
    return either(remedies[phase])


def memory_advice(config: Config, table: dict[str, int]) -> str:
    """The settings that would free the most, for a run with this `MemoryEstimate.table`."""
    layout = config.parallel
    spread = "parallel.shard=full" if layout.data > 1 else "more devices with parallel.data=N parallel.shard=full"
    if layout.shard == "full":
        spread = "more devices, with parallel.data, parallel.tensor or parallel.pipeline"
    offloading = {"on a GPU parallel.offload=idle": "idle" not in layout.offload, spread: True}
    remedies: dict[str, dict[str, object]] = {
        "weights": {"quantize=nf4": config.lora and not config.quantize, spread: True},
        "gradients and optimizer": {
            spread: True,
            "lora={}": not config.lora,
            "on a GPU parallel.offload=optimizer": "optimizer" not in layout.offload,
        },
        "reference": {"lora={}, which needs no second model": not config.lora, **offloading},
        "teacher": {"quantize=nf4": not config.quantize, **offloading},
        "critics and reward models": {
            "critic.model=head": config.method == "ppo" and config.critic.model != "head",
            "a reward server": any(str(part.source).startswith("model:") for part in config.reward or ()),
            "quantize=nf4": not config.quantize,
            **offloading,
        },
        "activations": {
            "recompute=true": not config.recompute,
            f"micro_tokens={max(1, (config.micro_tokens or 2) // 2)}": True,
            "a lower max_length": config.recompute,
            "parallel.tensor with parallel.sequence": config.recompute and not layout.sequence,
        },
        "KV cache": {f"rollout.cache_tokens={(config.rollout.cache_tokens or 2) // 2}": True},
    }
    largest = sorted((name for name in remedies if table.get(name)), key=lambda name: -table[name])[:2]
    return " ".join(
        f"For the {name} ({table[name] / 2**30:.1f} GiB), try {either(remedies[name])}." for name in largest
    )


def either(remedies: Mapping[str, object]) -> str:
    """Those that apply, joined by "or"."""
    chosen = [remedy for remedy, applies in remedies.items() if applies]
    return (", or " if len(chosen) > 2 or "," in "".join(chosen) else " or ").join(chosen)
