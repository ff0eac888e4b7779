"""`burnish check`."""

from contextlib import closing
from itertools import groupby
from typing import Any

from burnish.config.schema import Config
from burnish.data.groups import TokenSequence
from burnish.data.template import Template
from burnish.model.memory import advice
from burnish.observe.logs import to_json
from burnish.observe.terminal import printable
from burnish.recipes.base import Recipe
from burnish.recipes.jobs import build_recipe
from burnish.training.run_folder import dump_yaml

_SAMPLE_CHARACTERS = 4000


def run_check(config: Config, *, as_json: bool) -> None:
    with closing(build_recipe(config)) as recipe:
        steps, counts = recipe.total_steps, _counts(recipe)
        if as_json:
            print(to_json({"config": config.as_dict(), "data": counts, "columns": _columns(recipe)}))
            return
        samples = [_marked(sequence, recipe.template) for sequence in recipe.sequences(recipe.data[0])]
        data = [f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items()]
        data[2:2] = [f"  {count:,} for {reason}" for reason, count in recipe.data.dropped.items()]
        sections = {
            "Config": dump_yaml(config.as_dict()).rstrip(),
            "First record, with trained tokens in [[ ]]": "\n--\n".join(samples),
            "Columns": _described(_columns(recipe)),
            "Data": "\n".join([*data, f"longest sequence: {recipe.longest:,}", f"steps: {steps:,}"]),
            f"Estimated memory per rank on {recipe.hardware.device}": _memory(recipe),
        }
        print(printable("\n\n".join(f"# {title}\n{body}" for title, body in sections.items())))


def _memory(recipe: Recipe[Any]) -> str:
    table, capacity = recipe.memory_table(), recipe.footprint.capacity
    sizes = {**table, "total": sum(table.values())}
    lines = [f"{name}: {size / 2**30:.2f} GiB" for name, size in sizes.items() if size]
    verdict = f"It fits in {capacity / 2**30:.1f} GiB."
    if sizes["total"] > capacity:
        verdict = f"It does not fit in {capacity / 2**30:.1f} GiB. {advice(recipe.config, table)}"
    return "\n".join([*lines, verdict])


def _counts(recipe: Recipe[Any]) -> dict[str, int]:
    data = recipe.data
    counts = {"records": len(data), "dropped": data.dropped.total(), "tokens": int(data.column("tokens").sum())}
    counts["trained_tokens"] = int(data.column("trained").sum())
    if (lost := data.column("lost")).any():
        counts |= {"cut": int((lost > 0).sum()), "trained_tokens_cut": int(lost.sum())}
    return counts


def _columns(recipe: Recipe[Any]) -> dict[str, dict[str, list[str]]]:
    return {name: part.fates for name, part in zip(recipe.data.names, recipe.data.parts, strict=True)}


def _described(columns: dict[str, dict[str, list[str]]]) -> str:
    lines = [
        f"{f'{source}: ' * (len(columns) > 1)}{column} {', or in other rows '.join(fates)}"
        for source, own in columns.items()
        for column, fates in own.items()
    ]
    return "\n".join(lines) or "none"


def _marked(sequence: TokenSequence, template: Template) -> str:
    text = ""
    for trained, run in groupby(zip(sequence.trained, sequence.ids, strict=True), lambda token: token[0]):
        part = template.decode([token for _, token in run], special=True)
        if len(part) > _SAMPLE_CHARACTERS:
            part = f"{part[: _SAMPLE_CHARACTERS // 2]} ... {part[-_SAMPLE_CHARACTERS // 2 :]}"
        text += f"[[{part}]]" if trained else part
    return text if sequence.trained.any() else f"{text}[[the sampled answer]]"
