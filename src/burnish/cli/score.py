"""`burnish score`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from burnish.compat.adoption import adopt_rewards
from burnish.config.fields import Columns, Section
from burnish.config.loading import merge, parse_overrides, validate
from burnish.config.parts import Runtime
from burnish.config.rewards import RewardPart, RewardParts
from burnish.config.sandbox import Sandbox
from burnish.config.sources import DataSource
from burnish.data.completions import Completions, read_completions
from burnish.data.dataset import read_rows
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import ColumnSettings, Fields
from burnish.data.readers import Row
from burnish.errors import InputError
from burnish.observe.logs import to_line
from burnish.observe.terminal import logger
from burnish.rewards.base import Completion
from burnish.rewards.mixture import Reward

_BATCH = 256


class _Settings(Section):
    reward: RewardParts


class _ScoreSettings(Section):
    columns: Columns = {}  # noqa: RUF012 - pydantic copies it
    data: DataSource
    sandbox: Sandbox = Sandbox()


def reward_parts(spec: str) -> list[RewardPart]:
    return adopt_rewards(validate(_Settings, merge(parse_overrides([f"reward={spec}"]))).reward)


def run_score(spec: str, file: Path, overrides: Sequence[str] = (), *, with_columns: bool = False) -> None:
    settings = validate(_ScoreSettings, merge({"data": file}, parse_overrides(overrides)))
    columns = ColumnSettings.of(settings.columns, settings.data.columns, separator=settings.data.separator)
    with closing(Reward(reward_parts(spec), Runtime(sandbox=settings.sandbox))) as reward:
        rows = [(row, _read(row, columns, reward)) for row in read_rows(settings.data, columns, "train")]
        if not rows:
            raise InputError(f"{file} has no rows.")
        reward.check(((source.where, row.columns) for source, row in rows if row), every_row=False)
        batches = (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH))
        late = sum(_print_scores(reward, batch, with_columns) for batch in batches)
        if late:
            noun = "completion" if late == 1 else "completions"
            logger.info(f"{late} {noun} could not be checked in time, and scored 0. Raise reward.timeout.")


def _read(row: Row, columns: ColumnSettings, reward: Reward) -> Completions | None:
    """None for a row that cannot be scored. It keeps its line of the output."""
    try:
        completions = read_completions(Fields(row.fields, columns, row.where), reward.arguments())
        if reason := reward.unreadable_gold(completions.columns):
            raise Unusable(reason)
    except RowError as error:
        raise InputError(f"{row.where}: {error}.") from error
    except Unusable as reason:
        logger.info(f"{row.where}: not scored, for {reason}.")
        return None
    return completions


def _print_scores(reward: Reward, rows: list[tuple[Row, Completions | None]], with_columns: bool) -> int:
    """Returns how many checks ran out of time."""
    completions = [Completion(row.prompt, text, row.ids, row.columns) for _, row in rows if row for text in row.texts]
    scores = reward.score(completions) if completions else []
    waiting = iter(scores)
    for source, row in rows:
        row_scores = [next(waiting) for _ in row.texts] if row else []
        for score in row_scores:
            if score.total is None:
                logger.info(f"{source.where}: scoring failed: {score.error}")
        line = {**(source.fields if with_columns else {}), "reward": row_scores[row.best].total if row else None}
        totals = {"rewards": [score.total for score in row_scores]} if len(row_scores) > 1 else {}
        print(to_line(line | totals), end="")
    return sum(score.timed_out and score.total is not None for score in scores)
