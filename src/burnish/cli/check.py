"""`burnish check`."""

from itertools import groupby
from typing import Any

from burnish.config.schema import Config
from burnish.data.groups import TokenSequence
from burnish.data.prompts import sequences_of
from burnish.data.template import Template
from burnish.engine.paths import describe_path
from burnish.observe.logs import to_json
from burnish.observe.terminal import printable
from burnish.reporting.remedies import memory_advice
from burnish.rollout.rehearsal import rehearse
from burnish.training.job import Job
from burnish.training.run_folder import dump_yaml

_SAMPLE_CHARACTERS = 4000


def run_check(config: Config, *, as_json: bool, whole_config: bool = False) -> None:
    with Job(config) as job:
        config, steps, counts = job.config, job.total_steps, _counts(job)
        models = (job.policy, *job.others.values())
        paths = {info.spec.key: describe_path(info, job.plan.longest, job.plan.hardware) for info in models}
        first = sequences_of(job.data[0])
        if job.player:
            first = rehearse(job.player, job.data[0], job.policy, job.template, config.rollout).sequence.branches
        if as_json:
            print(to_json({"config": config.as_dict(), "data": counts, "columns": _columns(job), "paths": paths}))
            return
        samples = [_marked(sequence, job.template) for sequence in first]
        data = [f"{name.replace('_', ' ')}: {count:,}" for name, count in counts.items()]
        data[2:2] = [f"  {count:,} for {reason}" for reason, count in job.data.dropped.items()]
        settings = config.as_dict()
        if not whole_config:
            settings = _only(settings, {"method": None} | config.model_dump(mode="json", exclude_defaults=True))
        sections = {
            "First record, with trained tokens in [[ ]]": "\n--\n".join(samples),
            "Columns": _described(_columns(job)),
            "Data": "\n".join([*data, f"longest sequence: {job.plan.longest:,}", f"steps: {steps:,}"]),
            "Path": "\n".join(f"{key}: {path}" for key, path in paths.items()),
            f"Estimated memory per rank on {job.plan.hardware.device}": _memory(job),
            "Config" if whole_config else "Config, without the defaults that --all shows": dump_yaml(settings).rstrip(),
        }
        print(printable("\n\n".join(f"# {title}\n{body}" for title, body in sections.items())))


def _only(values: Any, kept: Any) -> Any:
    """The keys of `values` that `kept` has too, in every section."""
    if not isinstance(values, dict) or not isinstance(kept, dict):
        return values
    return {key: _only(value, kept[key]) for key, value in values.items() if key in kept}


def _memory(job: Job) -> str:
    table, capacity = job.plan.memory_table(), job.plan.memory.capacity
    sizes = {**table, "total": job.plan.peak_memory}
    lines = [f"{name}: {size / 2**30:.2f} GiB" for name, size in sizes.items() if size]
    verdict = f"It fits in {capacity / 2**30:.1f} GiB."
    if sizes["total"] > capacity:
        verdict = f"It does not fit in {capacity / 2**30:.1f} GiB. {memory_advice(job.config, table)}"
    if job.plan.memory.is_gpu:
        verdict = job.plan.refusal or job.plan.summary()
    return "\n".join([*lines, verdict])


def _counts(job: Job) -> dict[str, int]:
    data = job.data
    counts = {"records": len(data), "dropped": data.dropped.total(), "tokens": int(data.column("tokens").sum())}
    counts["trained_tokens"] = int(data.column("trained").sum())
    if (lost := data.column("lost")).any():
        counts |= {"cut": int((lost > 0).sum()), "trained_tokens_cut": int(lost.sum())}
    return counts


def _columns(job: Job) -> dict[str, dict[str, list[str]]]:
    return {name: part.fates for name, part in zip(job.data.names, job.data.parts, strict=True)}


def _described(columns: dict[str, dict[str, list[str]]]) -> str:
    lines = [
        f"{f'{source}: ' * (len(columns) > 1)}{column} {', or in other rows '.join(fates)}"
        for source, by_column in columns.items()
        for column, fates in by_column.items()
    ]
    return "\n".join(lines) or "none"


def _marked(sequence: TokenSequence, template: Template) -> str:
    text = ""
    for trained, run in groupby(zip(sequence.trained, sequence.ids, strict=True), lambda token: token[0]):
        part = template.decode([token for _, token in run], special=True)
        if len(part) > _SAMPLE_CHARACTERS:
            part = f"{part[: _SAMPLE_CHARACTERS // 2]} ... {part[-_SAMPLE_CHARACTERS // 2 :]}"
        text += f"[[{part}]]" if trained else part
    return text if sequence.trained.any() else f"{text}[[the sampled completion]]"
