"""A model's files, in a folder or on the hub. A hub id may name its revision: `org/name@revision`."""

import json
from contextlib import suppress
from pathlib import Path

import transformers

from burnish.errors import InputError

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def split_revision(path: str) -> tuple[str, str | None]:
    name, _, revision = (path, "", "") if Path(path).exists() else path.partition("@")
    return name, revision or None


def located(path: str) -> dict[str, str]:
    """As the arguments of `from_pretrained`."""
    name, revision = split_revision(path)
    return {"pretrained_model_name_or_path": name, "revision": revision or "main"}


def find_file(path: str, name: str) -> str | None:
    """A file of a model folder or a hub model."""
    if Path(path).exists():
        return str(Path(path, name)) if Path(path, name).is_file() else None
    repository, revision = split_revision(path)
    with suppress(OSError, ValueError):
        return transformers.utils.cached_file(repository, name, revision=revision)
    return None


def at_commit(path: str) -> str:
    """Names the commit in place of a branch or a tag, which may move."""
    name, revision = split_revision(path)
    if not revision:
        return path
    files = (find_file(path, f"{kind}.json") for kind in ("config", "adapter_config", "tokenizer_config"))
    if not (file := next(filter(None, files), None)):
        raise InputError(f"revision: the hub has no model '{name}' at '{revision}'. Name a branch, a tag or a commit.")
    return f"{name}@{Path(file).parent.name}"  # the hub's cache has a folder for each commit


def weight_files(path: str) -> list[str]:
    for name in _WEIGHT_FILES:
        if file := find_file(path, name):
            return [file]
        if index := find_file(path, f"{name}.index.json"):
            shards = sorted(set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values()))
            return [find_file(path, shard) or str(Path(path, shard)) for shard in shards]
    return []
