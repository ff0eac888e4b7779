"""Which files a folder or a glob stands for. Held-out files are never among those for training."""

import glob
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from burnish.config.text import read_text
from burnish.data.readers import READERS, TEXT_KINDS, file_kind, is_text, without_compression
from burnish.errors import InputError, suggest

# Evaluation takes the first held-out split that there is.
_HELD_OUT = {
    "test": ("test", "testing", "tests", "测试"),
    "validation": ("validation", "validate", "valid", "val", "dev", "devtest", "验证"),
    "eval": ("eval", "evals", "evaluation", "holdout", "heldout"),
}
_SPLITS = {**_HELD_OUT, "train": ("train", "training", "训练")}
_SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words}
_EMPTY_WORDS = frozenset({"data", "dataset", "set", "split", "part", "shard", "of", "text", "corpus", "集"})
_NOT_DATA = re.compile(r"(\.|~\$).*|(readme|licen[cs]e)(\.txt|\.md)?|dataset_infos?\.json|cache-\w+\.arrow", re.I)
_OF_A_RUN = re.compile(
    r"checkpoints|model|base|inputs|wandb|tensorboard|config\.yaml|report\.html|(burnish|trace|held_out)\.json"
    r"|(metrics|eval|statistics|samples|eval_samples(-\w+)?|warnings)\.jsonl"
)


class _Name(NamedTuple):
    """What a file's or folder's name says. `train_schedules` has a split's word, but may be only a title."""

    split: str | None
    others: tuple[str, ...]
    starts_with_split: bool
    ends_in_split: bool


class Found(NamedTuple):
    files: list[Path]
    notes: list[str]  # on the files that are left out


def pick_split(names: Collection[str], given: str | None, split: str, label: str) -> str:
    """Of a dataset whose splits have names."""
    usual = _SPLITS["train"] if split == "train" else [word for words in _HELD_OUT.values() for word in words]
    for name in [given] if given else usual:
        if name in names:
            return name
    raise InputError(f"{label} has no split '{given or split}'. Set split. {suggest('', names)}")


def is_glob(name: str) -> bool:
    return bool(re.search(r"[*?\[]", name)) and "://" not in name and not Path(name).exists()


def find_files(name: str, given: str | None, split: str, *, text: bool) -> Found:
    """`given` is the source's own split, and `split` the one to take otherwise. `text` takes text files too."""
    path, pattern, notes = Path(name), "", list[str]()
    matches = [path]
    if (path / "dataset_dict.json").is_file():
        names = [entry.parent.name for entry in path.glob("*/state.json")]
        return Found(list(_walk(path / pick_split(names, given, split, name), set())), notes)
    if is_glob(name):
        matches = sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207 - pathlib's skips linked folders
        if not matches:
            raise InputError(f"No file matches '{name}'. Paths start from the current folder.")
        fixed = next((index for index, part in enumerate(path.parts) if _has_wildcard(part)), len(path.parts) - 1)
        path, pattern = Path(*matches[0].parts[:fixed]), "/".join(path.parts[fixed:])
    try:
        seen: set[Path] = set()
        found = [file for match in matches for file in _walk(match, seen)]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    kinds = (*READERS, *(TEXT_KINDS if text else ()))
    files = [file.relative_to(path) for file in found if file_kind(file) in kinds]
    if not files:
        raise InputError(f"{name} holds no data file ({', '.join(kinds)}).")
    if unread := [file.relative_to(path) for file in found if file_kind(file) not in kinds]:
        notes.append(f"{name}: not read, being of another kind: {_listed(unread)}.")

    splits = _splits_of(files)
    is_named = not given and set(splits.values()) == {_read_name(pattern).split}  # as by `test-*.jsonl`
    chosen = files if is_named else _choose(splits, given, split)
    if not chosen:
        raise InputError(f"{name} has no file named for the split '{given or split}'. Name one of {_listed(files)}.")
    if left_out := sorted(set(files) - set(chosen)):
        notes.append(f"{name}: the split '{given or split}' is {_listed(chosen)}, and not {_listed(left_out)}.")
    _refuse_copies(name, chosen)
    return Found([path / file for file in chosen], notes)


def _has_wildcard(part: str) -> bool:
    return bool(re.search(r"[*?\[]", re.sub(r"\[[*?\[]\]", "", part)))  # `[[]` is an escaped bracket


def _walk(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, and gives each file once however many lead to it."""
    if path.is_symlink() and not path.exists() and (file_kind(path) in (*READERS, *TEXT_KINDS, "")):
        raise InputError(f"{path} is a link to {path.readlink()}, which is missing. Restore it, or remove the link.")
    if not path.exists() or (real := path.resolve()) in seen:
        return
    seen.add(real)
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        yield from (file for shard in _saved_shards(path) for file in _walk(shard, seen))
    elif path.is_dir():
        is_run = (path / ".lock").is_file() and (path / "config.yaml").is_file()  # `output` may lie among the data
        for entry in sorted(item for item in path.iterdir() if not (is_run and _OF_A_RUN.fullmatch(item.name))):
            is_link_upward = entry.is_symlink() and entry.is_dir() and real.is_relative_to(entry.resolve())
            if not _NOT_DATA.fullmatch(entry.name) and not is_link_upward:
                yield from _walk(entry, seen)
    elif path.is_file() and not _NOT_DATA.fullmatch(path.name) and path.name != "dataset_dict.json":
        yield path


def _saved_shards(folder: Path) -> list[Path]:
    """Of `Dataset.save_to_disk`, whose folder may also hold the shards of an earlier save."""
    try:
        shards = [folder / entry["filename"] for entry in json.loads(read_text(folder / "state.json"))["_data_files"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{folder / 'state.json'} lists no data files. Save the dataset again.") from error
    if missing := [shard for shard in shards if shard.parent != folder or not shard.is_file()]:
        raise InputError(f"{missing[0]}, which state.json lists, is missing from its folder. Save the dataset again.")
    return shards


def _read_name(part: str) -> _Name:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower()
    spaced = re.sub(r"(held|hold)[\W_]out", r"\1out", spaced)
    words = [
        re.sub(r"(?<=...)(set|data)$", "", word) if word not in _EMPTY_WORDS else word
        for word in re.findall(r"[a-z]+|训练|测试|验证|[^\W\d_]", spaced)
    ]
    words = [word for word in words if word not in _EMPTY_WORDS]
    split = next((split for split, known in _SPLITS.items() if set(known) & set(words)), None)
    others = tuple(word for word in words if _SPLIT_OF.get(word) != split or split is None)
    return _Name(split, others, bool(split) and words[0] in _SPLIT_OF, bool(split) and words[-1] in _SPLIT_OF)


def _parts(file: Path) -> tuple[str, ...]:
    return (*file.parent.parts, without_compression(file).stem)


def _splits_of(files: list[Path]) -> dict[Path, str | None]:
    def weight(name: _Name) -> tuple[bool, ...]:
        return bool(name.split), bool(name.split) and not name.others, name.split in _HELD_OUT

    names = {file: max(map(_read_name, reversed(_parts(file))), key=weight) for file in files}
    all_named = all(name.split for name in names.values()) and any(
        name.starts_with_split or name.ends_in_split or not is_text(file) for file, name in names.items()
    )
    has_held_out = any(name.split in _HELD_OUT for name in names.values())
    siblings = Counter(others for _, others in {(name.split, name.others) for name in names.values()})

    def is_split(file: Path, name: _Name) -> bool:
        if not name.others or all_named or siblings[name.others] > 1:
            return True
        # A text's title may have any word in it. In doubt, a file is kept from training rather than leaked.
        if name.split == "train":
            return (name.ends_in_split or has_held_out) and not is_text(file)
        return name.starts_with_split or name.ends_in_split or not is_text(file)

    return {file: name.split if is_split(file, name) else None for file, name in names.items()}


def _choose(splits: dict[Path, str | None], given: str | None, split: str) -> list[Path]:
    def named(name: str | None) -> list[Path]:
        return [file for file, found in splits.items() if found == name]

    if given:
        word = re.compile(rf"(?<![a-z]){re.escape(given.lower())}(?![a-z])")
        by_word = [file for file in splits if word.search("/".join(_parts(file)).lower())]
        if given not in _SPLIT_OF:
            return by_word
        by_split = named(_SPLIT_OF[given])
        return [file for file in by_word if splits[file] == _SPLIT_OF[given]] or by_split
    if split == "train":
        return named("train") or named(None)
    return next(filter(None, map(named, _HELD_OUT)), [] if named("train") else named(None))


def _refuse_copies(name: str, files: list[Path]) -> None:
    """The same rows are often saved in two formats, side by side or in a folder for each."""
    first: dict[tuple[str, ...], Path] = {}
    for file in files:
        parts = [part for part in _parts(file) if f".{part}" not in READERS and not re.match(r"data-\d+-of-", part)]
        other = first.setdefault(tuple(parts), file)
        if (file_kind(other), other.suffix) != (file_kind(file), file.suffix):
            raise InputError(
                f"{name} holds {other} and {file}, which may be the same rows twice. "
                f"Name one, or one kind with a glob such as '*{file.suffix}', or list both as sources."
            )


def _listed(files: Iterable[Path]) -> str:
    names = [str(file) for file in files]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
