"""Tiny models with recurrent layers whose states matter."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.lfm2 import modeling_lfm2

from burnish.model.recurrent.recurrence import Recurrence

from support.families import make_family

needs_fast_tiers = pytest.mark.skipif(
    not hasattr(modeling_lfm2, "causal_conv1d_forward"), reason="this Transformers has only the general tier"
)


def make_hybrid(folder, name, **changes):
    """A random model forgets its state within a token or two, which would hide a wrong one. These decay slowly."""
    file = Path(make_family(folder, name, **changes), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    slow = {name: torch.linspace(-4, 0, len(tensor)) for name, tensor in tensors.items() if name.endswith("A_log")}
    save_file(tensors | slow, file, {"format": "pt"})
    return str(folder)


def in_tier(model, tier):
    if tier:
        kinds = {name: replace(kind, tier=tier) for name, kind in model.recurrence.kinds.items()}
        model.recurrence = Recurrence(kinds, model.network, model.hardware.device)
    return model
