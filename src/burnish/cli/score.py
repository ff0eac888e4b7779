"""`burnish score`."""

from contextlib import closing, suppress
from pathlib import Path

from burnish.compat.adoption import adopt_rewards
from burnish.config.fields import Section
from burnish.config.loading import merge, parse_overrides, validate
from burnish.config.rewards import RewardPart, RewardParts
from burnish.data import layouts
from burnish.data.answers import reply_messages
from burnish.data.readers import Row, read_rows
from burnish.errors import InputError
from burnish.observe.logs import to_json
from burnish.observe.terminal import note
from burnish.rewards.base import Answer
from burnish.rewards.mixture import Reward

_BATCH = 256


class _Settings(Section):
    reward: RewardParts


def reward_parts(spec: str) -> list[RewardPart]:
    parts = validate(_Settings, merge(parse_overrides([f"reward={spec}"]))).reward
    adopt_rewards(parts)
    return parts


def run_score(spec: str, file: Path) -> None:
    with closing(Reward(reward_parts(spec))) as reward:
        rows = [layouts.with_standard_names(row, {}) for row in read_rows(file, layouts.KNOWN_COLUMNS)]
        if not rows:
            raise InputError(f"{file} has no rows.")
        answers = [_answer(row) for row in rows]
        reward.check(((row.where, answer.columns) for row, answer in zip(rows, answers, strict=True)), every_row=False)
        for start in range(0, len(rows), _BATCH):
            for row, score in zip(rows[start:], reward.score(answers[start : start + _BATCH]), strict=False):
                if score.total is None:
                    note(f"{row.where}: scoring failed: {score.error}")
                print(to_json({"reward": score.total}))


def _answer(row: Row) -> Answer:
    fields = dict(row.fields)
    if "completion" not in fields:
        raise InputError(f"{row.where}: there is no 'completion' column to score.")
    completion = fields.pop("completion")
    prompt: str | list[layouts.Message] = ""
    try:
        text = reply_messages(completion)[-1]["content"]
        if layouts.first_column(fields, layouts.PROMPT_COLUMNS):
            with suppress(layouts.Unusable):
                prompt = layouts.prompt_value(fields)
    except layouts.RowError as error:
        raise InputError(f"{row.where}: {error}.") from error
    return Answer(
        prompt, text, fields.get("completion_ids") or [], layouts.reward_columns(fields, layouts.gold_answer(fields))
    )
