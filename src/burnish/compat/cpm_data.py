"""BMTrain's mixtures and `input`/`output` records, as files of rows."""

import json
import operator
import random
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any

from burnish.algorithms.models import policy_spec
from burnish.compat.cache import converted
from burnish.compat.cpm_mixture import Entry, read_mixture
from burnish.compat.cpm_records import files_of, read_records
from burnish.config.functions import load_function
from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.data.readers import Row, make_row
from burnish.errors import InputError, summarize
from burnish.model.info import read_model_info
from burnish.observe.logs import to_json
from burnish.observe.terminal import logger

Tokens = tuple[list[int], list[int]]  # ids and labels


def adopt_cpm_data(source: DataSource, spec: dict[str, str], config: Config) -> list[DataSource]:
    """A dataset with no usable record is left out."""
    entries, sources = read_mixture(Path(spec["path"]), spec.get("task")), []
    info = read_model_info(policy_spec(config)) if "supervised" in spec else None
    for entry in entries:
        script = [entry.transforms] if isinstance(entry.transforms, Path) else []
        if script and not config.trust_remote_code:
            raise InputError(
                f"{spec['path']}: the transform {script[0]} is Python code. Set trust_remote_code=true to run it."
            )
        tokens = info and (sorted(info.tokenizer.get_vocab().items()), info.max_length, "join" in spec)
        write = partial(_write, entry, info, "join" in spec)
        folder = converted(str(entry.path), [*files_of(entry.path), *script], (entry, tokens), write)
        counts = json.loads((folder / "counts.json").read_text())
        if dropped := ", ".join(f"{number} for {why}" for why, number in counts.items() if why not in ("read", "kept")):
            logger.info(f"{entry.path}: dropped {dropped}.")
        weight = entry.weight and entry.weight * counts["read"]
        changes = {"path": str(folder / "rows.jsonl"), "name": entry.name or source.name, "weight": weight}
        sources += [source.updated(changes)] * bool(counts["kept"])
    return sources


def _write(entry: Entry, info: Any, join: bool, folder: Path) -> None:
    counts, draws = Counter({"read": 0, "kept": 0}), random.Random(0)
    records = _transformed(entry, counts, draws)
    rows = _tokenised(records, entry, info, join, counts, draws) if info else (row.fields for row in records)
    with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
        for row in rows:
            print(to_json(row), file=file)
            counts["kept"] += 1
    (folder / "counts.json").write_text(json.dumps(counts))


def _transformed(entry: Entry, counts: Counter[str], draws: random.Random) -> Iterator[Row]:
    def copy(value: Any, record: Any) -> Any:
        if isinstance(value, dict):
            return {name: copy(inner, record) for name, inner in value.items()}
        return reduce(operator.getitem, value[1:].split("."), record) if str(value)[:1] == "$" else value

    mappings = [entry.transforms] if isinstance(entry.transforms, dict) else entry.transforms
    transform: Callable[..., Any] = lambda record, *_: copy(draws.choice(mappings), record) if mappings else record  # noqa: E731
    if isinstance(entry.transforms, Path):
        transform = load_function(f"{entry.transforms}:transform", "transforms")
    for row in read_records(entry.path):
        counts["read"] += 1
        try:
            result = transform(row.fields, 1, draws)
        except Exception as error:  # the user's code, or a field that the record lacks
            raise InputError(f"{row.where}: its transform failed with {summarize(error)}") from error
        if result is None:
            counts["a transform that skips them"] += 1
        else:
            yield make_row(row.where, result)


def _tokenised(
    records: Iterator[Row], entry: Entry, info: Any, join: bool, counts: Counter[str], draws: random.Random
) -> Iterator[dict[str, Any]]:
    """`<s> input output </s>`, trained after the input. Rows in any other layout are left to Burnish's own readers."""
    tokenizer, limit, pending = info.tokenizer, info.max_length, dict[str, list[int]]()

    def encode(row: Row) -> Tokens:
        if not all(isinstance(text, str) for text in (row.fields.get("input", ""), row.fields.get("output"))):
            raise InputError(f"{row.where}: input and output should be text.")
        texts = [row.fields.get("input", ""), row.fields["output"]]
        start, end = tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        start = start if tokenizer.bos_token_id is None else [tokenizer.bos_token_id, *start]
        end = [*end, tokenizer.eos_token_id]
        return start + end, [-100] * len(start) + end

    recent: list[list[int]] = []  # stands in for further draws from the dataset
    for row in records:
        if row.fields.keys() <= {"input", "prompt", "question"}:
            counts["no output"] += 1
            continue
        if "output" not in row.fields or "instruction" in row.fields:
            yield row.fields
            continue
        ids, labels = encode(row)
        if len(ids) > limit:
            counts[f"a length over {limit}"] += 1
            continue
        [further], record_ids = draws.choices(range(len(entry.incontext)), entry.incontext), ids
        for context in draws.sample(recent, min(further, len(recent))):
            if len(ids) + len(context) <= limit:
                ids, labels = ids + context, labels + [-100] * len(context)
        recent = [*recent[-63:], record_ids]
        if pending and (not join or len(pending["input_ids"]) + len(ids) > limit):
            yield pending
            pending = {}
        pending = {"input_ids": pending.get("input_ids", []) + ids, "labels": pending.get("labels", []) + labels}
    yield from [pending] * bool(pending)
