"""`burnish generate`: a training run's rollouts, without the training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.data.cells import Cell
from burnish.data.dataset import Part
from burnish.data.fields import Fields
from burnish.data.prompts import Prompt
from burnish.data.records import Limits, Reader, Record
from burnish.data.template import Template
from burnish.observe.terminal import logger
from burnish.observe.trace import Trace
from burnish.rewards.base import DOES_NOT_APPLY
from burnish.rewards.mixture import Reward
from burnish.rollout.episodes import Episode, flat
from burnish.rollout.local import Request
from burnish.training.datasets import Datasets
from burnish.training.inputs import with_results
from burnish.training.job import Job
from burnish.training.loaded import LoadedJob
from burnish.training.ranks import on_ranks
from burnish.training.resuming import prompted_as

Line = dict[str, Any]
_BATCH = 1024  # completions that are sampled before their lines are given


@dataclass(frozen=True)
class _PromptOfRow(Prompt):
    row: Line = field(default_factory=dict)


@dataclass(frozen=True)
class _KeepingRows:
    reader: Reader

    def __call__(self, fields: Fields) -> Record:
        record = self.reader(fields)
        row = {name: str(value) if isinstance(value, Cell) else value for name, value in fields.row.items()}
        return replace(record, value=_PromptOfRow(**vars(record.value), row=row))


class _Rows(Datasets):
    """Those that training would read. Gold answers alone set no reward."""

    def __init__(
        self, config: Config, template: Template, limits: Limits, reader: Reader, reward: Reward, *_: Any, **__: Any
    ) -> None:
        super().__init__(config, template, limits, _KeepingRows(reader), reward, False, needs_rule=False)

    def _read(self, source: DataSource, split: str) -> Part[Any]:
        return super()._read(source, "train")


class _GenerationJob(Job):
    datasets_class = _Rows


def run_generation(config: Config, take: Callable[[Line], object]) -> None:
    """Gives `take` a line for each completion, in the rows' order. In one process, it has them batch by batch."""
    config, prepare = with_results(prompted_as(config, config.model)), partial(_GenerationJob, training=False)
    if config.parallel.needs_group or config.cluster.address:
        for line in on_ranks(_all_lines, prepare, config):
            take(line)
    else:
        on_ranks(partial(_give_lines, take), prepare, config)


def _give_lines(take: Callable[[Line], object], job: Job) -> None:
    for line in _lines(job):
        take(line)


def _all_lines(job: Job) -> list[Line]:
    return list(_lines(job))


def _lines(job: Job) -> Iterator[Line]:
    config, trace = job.config, Trace()
    rollouts, size = LoadedJob(job, trace).rollouts, max(1, _BATCH // config.rollout.group_size)
    assert rollouts and job.reward
    has_reward = bool(job.reward.parts or (job.player and job.player.gives_reward))
    truncated = failed = 0
    for start in range(0, len(job.data), size):
        if start:
            logger.info(f"Sampled {start:,} of {len(job.data):,} rows.")
        prompts = [job.data[index] for index in range(start, min(start + size, len(job.data)))]
        request = Request(prompts, config.rollout, (config.seed,), 0, start)
        for episode in flat(rollouts.collect(rollouts.submit(request)).groups):
            truncated, failed = truncated + episode.truncated, failed + _has_failed(episode)
            yield _line(episode, has_reward)
        trace.take()  # nobody reads it, and it would grow
    if truncated:
        limit = "rollout.max_turns" if job.player else "rollout.max_new_tokens"
        logger.info(f"{truncated} completions were cut off by {limit} or max_length.")
    if failed:
        logger.warning(f"{failed} completions failed or could not be scored. Their lines say why, under 'error'.")


def _has_failed(episode: Episode) -> bool:
    return not episode.is_scored and episode.score.error != DOES_NOT_APPLY


def _line(episode: Episode, has_reward: bool) -> Line:
    """A column of the row that has one of our names stays, as `row/NAME`."""
    added: Line = {"completion": episode.text}
    if episode.dialogue:
        logged = episode.dialogue.messages
        added["messages"] = [{key: value for key, value in message.items() if key != "sampled"} for message in logged]
    if has_reward or episode.is_scored:
        added["reward"] = episode.score.total
    if _has_failed(episode):
        added["error"] = episode.score.error
    assert isinstance(episode.prompt, _PromptOfRow)
    return {f"row/{name}" if name in added else name: value for name, value in episode.prompt.row.items()} | added
