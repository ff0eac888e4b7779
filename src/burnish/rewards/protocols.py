"""What reward servers are sent and what they reply. docs/serving.md lists the fields."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from burnish.connection import message_in
from burnish.data.cells import parse_cell
from burnish.data.errors import RowError
from burnish.data.messages import to_messages
from burnish.rewards.base import DOES_NOT_APPLY, Completion, Score, Transcript, Verdict
from burnish.rewards.gold import with_decimal_point

# A client offers whole rows with this header. Burnish's server asks for them with the status; others never see them.
ROWS_HEADER, ROWS_WANTED = "X-Burnish-Rows", 428
# Other tools' clients decode a reply with the tokens that ended and padded it.
_BAR = r"[|\N{FULLWIDTH VERTICAL LINE}]"
_END_NAMES = (
    "im_end|end|eo[smt](?:_id)?|end.?of.?(?:text|sentence|turn)|return|user|observation|(?:[a-z]*[_▁])*pad(?:_id|▁)?"
)
_END_TOKENS = re.compile(rf"(?:(?:</s>|<(?:eos|pad|unk|end_of_turn)>|<{_BAR}(?:{_END_NAMES}){_BAR}>)\s*)++")
_ANY_LAST_TOKEN = re.compile(r"<\|\w+\|>\s*\Z")
_ROW: dict[str, Any] = {"prompt": str | list, "text": str, "ids": list, "columns": dict, "opening": str}


class BadMessage(ValueError):
    pass


class Protocol:
    batch: ClassVar[int] = 64  # samples in a request

    def request(self, completions: Sequence[Completion]) -> dict[str, Any]:
        raise NotImplementedError

    def scores(self, reply: dict[str, Any]) -> Any:
        raise NotImplementedError

    def read_reply(self, reply: Any, count: int) -> list[Verdict]:
        if not isinstance(reply, dict):
            raise BadMessage("the reply is not a JSON object")
        if reply.get("error_code") not in (None, 0) or reply.get("error"):
            raise BadMessage(f"the server replied: {message_in(reply)}")
        try:
            values = self.scores(reply)
        except (KeyError, IndexError, TypeError) as error:
            raise BadMessage(f"the reply has no scores: {reply!r:.200}") from error
        _check_scores(values, count)
        return [Verdict(float(value)) for value in values]


class PaddleNlp(Protocol):
    def request(self, completions: Sequence[Completion]) -> dict[str, Any]:
        prompts = [_transcript(completion).plain_prompt for completion in completions]
        return {"src": prompts, "tgt": list(map(_label, completions)), "response": [item.text for item in completions]}

    def scores(self, reply: dict[str, Any]) -> Any:
        return reply["score"]

    def read_request(self, body: dict[str, Any]) -> list[Completion]:
        rows = zip(*_columns(body, "response", "src", "tgt"), strict=True)
        return [_decoded(prompt or "", text, label) for text, prompt, label in rows]

    def reply(self, scores: list[float | None], parts: dict[str, Any], error: str | None) -> tuple[int, dict[str, Any]]:
        """A failure has status 200, as in PaddleNLP's server, but null where that has zeros."""
        return 200, {"error_code": 500 if error else 0, "error_msg": error or "Success", "score": scores}


class OpenRlhf(Protocol):
    def request(self, completions: Sequence[Completion]) -> dict[str, Any]:
        transcripts = list(map(_transcript, completions))
        queries, prompts = [item.whole for item in transcripts], [item.prompt for item in transcripts]
        return {"query": queries, "prompts": prompts, "labels": list(map(_label, completions))}

    def scores(self, reply: dict[str, Any]) -> Any:
        return [reply["rewards"]] if type(reply["rewards"]) in (int, float) else reply["rewards"]

    def read_request(self, body: dict[str, Any]) -> list[Completion]:
        completions = []
        for query, prompt, label in zip(*_columns(body, "query", "prompts", "labels"), strict=True):
            prompt = prompt if prompt and query.startswith(prompt) else ""
            completions.append(replace(_decoded(prompt, query.removeprefix(prompt), label), verbatim=query))
        return completions

    def reply(self, scores: list[float | None], parts: dict[str, Any], error: str | None) -> tuple[int, dict[str, Any]]:
        """OpenRLHF makes a tensor of each log and expects it in every reply, so a part with no value adds its 0."""
        logs = {name: [value or 0.0 for value in values] for name, values in parts.items()}
        return (500, {"error": error}) if error else (200, {"rewards": scores, "scores": scores, "extra_logs": logs})


@dataclass(frozen=True)
class VllmClassify(Protocol):
    batch = 1

    label: int | None
    logit: bool

    def request(self, completions: Sequence[Completion]) -> dict[str, Any]:
        options = {"add_special_tokens": False, "use_activation": self.label is not None and not self.logit}
        return {"input": _transcript(completions[0]).whole, **options}

    def scores(self, reply: dict[str, Any]) -> Any:
        return [item["probs"][-1 if self.label is None else self.label] for item in reply["data"]]


class CodeVerifier(Protocol):
    """ColossalChat's. The score is 1 if the completion's last Python block passes every test."""

    batch = 1

    def request(self, completions: Sequence[Completion]) -> dict[str, Any]:
        program = (re.findall(r"```python\n(.*?)```", completions[0].text, re.DOTALL) or [""])[-1]
        tests = parse_cell(completions[0].columns.get("test_cases"))
        return {"in_outs": tests, "generation": program, "timeout": 10, "debug": False}

    def scores(self, reply: dict[str, Any]) -> Any:
        results = reply["result"]  # per test: true, false, or a negative code
        return [float(bool(results) and all(test == 1 for test in results))] if isinstance(results, list) else results


def rows_of(completions: Sequence[Completion]) -> list[dict[str, Any]]:
    """All that a reward could read in the training process."""
    return [{name: getattr(item, name) for name in _ROW} | {"columns": _sent_columns(item)} for item in completions]


def read_rows(rows: Any) -> list[Completion]:
    if not isinstance(rows, list) or not all(isinstance(row, dict) and row.keys() == _ROW.keys() for row in rows):
        raise BadMessage(f"'rows' must be a list of objects with {', '.join(_ROW)}")
    if wrong := [name for row in rows for name, kind in _ROW.items() if not isinstance(row[name], kind)]:
        raise BadMessage(f"'rows' has a '{wrong[0]}' of the wrong type")
    try:
        prompts = [to_messages(row["prompt"]) if isinstance(row["prompt"], list) else row["prompt"] for row in rows]
    except RowError as error:
        raise BadMessage(f"'rows': {error}") from error
    return [Completion(**row | {"prompt": prompt}) for row, prompt in zip(rows, prompts, strict=True)]


def verdicts_of(scores: Sequence[Score]) -> dict[str, Any]:
    """The reply to rows: each sample's own outcome, which the other protocols cannot express."""
    errors = [None if score.error == DOES_NOT_APPLY else score.error for score in scores]
    verdicts = [[s.total, error, s.no_answer] for s, error in zip(scores, errors, strict=True)]
    return {"verdicts": verdicts, "timed_out": [place for place, score in enumerate(scores) if score.timed_out]}


def read_verdicts(reply: Any, count: int) -> list[Verdict]:
    try:
        late = set(reply.get("timed_out", ()))
        verdicts = [
            Verdict(value, error and str(error), bool(no_answer), place in late)
            for place, (value, error, no_answer) in enumerate(reply["verdicts"])
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BadMessage(f"the reply has no scores: {reply!r:.200}") from error
    _check_scores([0 if verdict.value is None else verdict.value for verdict in verdicts], count)
    return verdicts


def _check_scores(values: Any, count: int) -> None:
    if not isinstance(values, list) or len(values) != count:
        raise BadMessage(f"the reply does not have {count} scores: {values!r:.200}")
    if not all(type(value) in (int, float) and abs(value) <= sys.float_info.max for value in values):
        raise BadMessage(f"the reply has a score that is not a finite number: {values!r:.200}")


def _transcript(completion: Completion) -> Transcript:
    prompt = completion.prompt_text
    return completion.transcript() if completion.transcript else Transcript(prompt, prompt, prompt + completion.text)


def _decoded(prompt: str, text: str, label: Any) -> Completion:
    """What a reward would get in training: no end tokens, and the tag that the prompt leaves open."""
    ends = (match for match in _END_TOKENS.finditer(text) if match.end() == len(text))
    end = next(ends, None) or _ANY_LAST_TOKEN.search(text)
    opening = "<think>" if prompt.rstrip().endswith("<think>") else ""
    return Completion(prompt, text[: end.start()] if end else text, [], {"answer": label}, opening)


def _sent_columns(completion: Completion) -> dict[str, Any]:
    """A server cannot know that a gold answer came from a table with decimal commas."""
    return {key: with_decimal_point(value) if key == "answer" else value for key, value in completion.columns.items()}


def _label(completion: Completion) -> str:
    label = with_decimal_point(completion.columns.get("answer"))
    return "" if label is None else str(label)


def _columns(body: dict[str, Any], texts: str, prompts: str, labels: str) -> list[list[Any]]:
    """Only the texts are required."""
    if not isinstance(body.get(texts), list) or not all(isinstance(text, str) for text in body[texts]):
        raise BadMessage(f"'{texts}' must be a list of strings")
    count = len(body[texts])
    columns = {name: [None] * count if body.get(name) is None else body[name] for name in (texts, prompts, labels)}
    for name, values in columns.items():
        if not isinstance(values, list) or len(values) != count:
            raise BadMessage(f"'{name}' must be a list as long as '{texts}', which has {count}")
    if not all(prompt is None or isinstance(prompt, str) for prompt in columns[prompts]):
        raise BadMessage(f"'{prompts}' must be a list of strings")
    return list(columns.values())
