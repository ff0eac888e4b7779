"""Weights from another tool's files, without running pickled code."""

import codecs
import json
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish.errors import InputError, summarize
from burnish.model.info import find_file

# By NumPy's codes. It has no bfloat16, so Paddle stores those bits as uint16.
_TYPES = {"f2": torch.float16, "u2": torch.bfloat16, "f4": torch.float32, "f8": torch.float64}
_TYPES |= {"i4": torch.int32, "i8": torch.int64}


def weight_files(path: str, names: Sequence[str]) -> list[Path]:
    """The first of `names` that the model has; for an index, the shards that it lists."""
    first = next(filter(None, (find_file(path, name) for name in names)), None)
    if first is None or not first.endswith(".json"):
        return [Path(first)] if first else []
    shards = sorted(set(json.loads(Path(first).read_text())["weight_map"].values()))
    return [Path(find_file(path, name) or Path(path, name)) for name in shards]


def read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            stored = load_file(file).items()
            return {key: value.view(torch.bfloat16) if value.dtype == torch.uint16 else value for key, value in stored}
        if file.suffix == ".pdparams":
            state = _read_pdparams(file)
        else:
            state = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{file} is damaged, or holds Python objects, which are never loaded. Save plain tensors."
        ) from error
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, TypeError, SafetensorError) as error:
        raise InputError(f"Cannot read the weights in {file}. {summarize(error)}") from error
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{file} is not a state dictionary of tensors.")
    return dict(state)


def write_shards(shards: Iterable[dict[str, Tensor]], folder: Path) -> dict[str, torch.Size]:
    """As Transformers reads them, with one in memory at a time. Returns every tensor's shape."""
    places, shapes = dict[str, str](), dict[str, torch.Size]()
    for index, shard in enumerate(shards):
        file = f"model-{index}.safetensors"
        save_file({name: value.contiguous().clone() for name, value in shard.items()}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(shard, file)
        shapes |= {name: value.shape for name, value in shard.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return shapes


class _Pickled:
    """Stands in for NumPy's array and its type, so that the file gets to call no part of NumPy."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, tuple[Any, ...]()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def tensor(self) -> Tensor:
        _, shape, kind, by_column, content = self.state
        if not isinstance(kind, _Pickled) or not isinstance(content, bytes):
            raise pickle.UnpicklingError
        flat = torch.frombuffer(bytearray(content), dtype=_TYPES[kind.arguments[0]])
        return flat.view(shape[::-1]).permute(*reversed(range(len(shape)))) if by_column else flat.view(shape)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Pickled
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 writes bytes
            return lambda text, _: codecs.encode(text, "latin-1")
        raise pickle.UnpicklingError


def _read_pdparams(file: Path) -> Any:
    with file.open("rb") as stream:
        state = _ArraysOnly(stream).load()
    if not isinstance(state, dict):
        return state
    state.pop("StructuredToParameterName@@", None)
    for name, value in state.items():
        array = value[1] if isinstance(value, tuple) else value  # it may come with Paddle's internal name
        state[name] = array.tensor() if isinstance(array, _Pickled) else array
    return state
