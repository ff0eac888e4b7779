"""Weights from another tool's files, without running pickled code."""

import pickle
import zipfile
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from burnish.errors import InputError, summarize


def read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{file} is damaged, or holds Python objects, which are never loaded. Save plain tensors."
        ) from error
    except (OSError, RuntimeError, EOFError, KeyError, SafetensorError) as error:
        raise InputError(f"Cannot read the weights in {file}. {summarize(error)}") from error
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{file} is not a state dictionary of tensors.")
    return dict(state)
