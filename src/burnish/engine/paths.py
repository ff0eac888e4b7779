"""Which path a model will take, found without its weights."""

from dataclasses import replace

import torch

from burnish.config.layout import Parallel
from burnish.errors import summarize
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo, quiet
from burnish.model.kernels.library import has_kernels
from burnish.model.loading import skeleton_of
from burnish.model.patches.probe import reason_in_config
from burnish.model.recurrent.recurrence import Kinds
from burnish.observe.terminal import muted
from burnish.parallel.mesh import Mesh
from burnish.parallel.twin import Findings


def describe_path(info: ModelInfo, longest: int, hardware: Hardware | None = None) -> str:
    """By the probe that a run makes, here on the CPU and on a twin with random weights.

    With the run's `hardware`, on which they depend, it names the tiers of recurrent layers too.
    """
    host = Hardware(torch.device("cpu"), torch.float32)
    if reason := "forward is plain" if info.spec.eager else reason_in_config(Model(skeleton_of(info), info, host), 0):
        return path_name(reason, {})
    try:
        with muted(), quiet():
            plain = replace(info, spec=replace(info.spec, quantize=None))
            found = Findings.of(plain, host, longest, Parallel(), Mesh())
    except Exception as error:  # model code raises anything
        return f"not known until the weights are loaded, because a twin of it raised {summarize(error)}"
    tiers = _tiers(found.mixers, hardware) if hardware and not found.eager_because else []
    return "; ".join([path_name(found.eager_because, found.mixers), *tiers])


def _tiers(mixers: Kinds, hardware: Hardware) -> list[str]:
    in_c = "kernels" if has_kernels(hardware) else "segments"
    tiers = {name: in_c if kind.tier == "kernels" else kind.tier for (_, name), kind in mixers.items()}
    return [f"the {name} layers take the {tier} tier" for name, tier in tiers.items()]


def path_name(eager_because: str | None, mixers: Kinds) -> str:
    if eager_because:
        return f"the eager fallback, because {eager_because}"
    if any(kind.tier == "general" for kind in mixers.values()):
        return "the tree forward, with recurrent layers once for each branch"
    return "the tree forward"
