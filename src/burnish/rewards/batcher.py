"""The order in which a server scores its clients' samples.

Requests that arrive while one batch is scored make up the next. If a batch runs out of time, its samples are tried
alone, between the batches that follow, and a request whose sample hangs lets the others go first.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from queue import Empty, Queue

from burnish.errors import summarize
from burnish.rewards.base import Completion, Score
from burnish.rewards.mixture import Reward

_BATCH = 256  # samples, after which no further request joins
_MOST_HUNG_COMPLETIONS = 2  # in a row, after which the rest of that prompt's fail untried


@dataclass
class _Request:
    completions: list[Completion]
    reply: Future[list[Score]] = field(default_factory=Future)
    scores: list[Score] = field(default_factory=list)
    untried: deque[int] = field(default_factory=deque)  # the places of the completions that are still to be tried alone
    hung: list[str] = field(default_factory=list)  # the prompt of each time-out since the last completion that ended

    def finish(self) -> None:
        if self.reply.set_running_or_notify_cancel():
            self.reply.set_result(self.scores)


class Batcher:
    """The web server's thread submits. The main thread scores, as in training: some functions need its signals."""

    def __init__(self, reward: Reward) -> None:
        reward.stop_at_timeouts()
        self._reward, self._new, self._delayed = reward, Queue[_Request](), deque[_Request]()

    @property
    def waiting(self) -> int:
        return self._new.qsize() + len(self._delayed)

    def submit(self, completions: list[Completion]) -> Future[list[Score]]:
        """No more time is spent on a request once its future is cancelled."""
        self._new.put(request := _Request(completions))
        return request.reply

    def run(self, going: Callable[[], bool]) -> None:
        while going():
            arrived = deque[_Request]()
            with suppress(Empty):
                while True:
                    arrived.append(self._new.get(timeout=0 if arrived or self._delayed else 0.1))
            while arrived:
                self._score_together(_take_batch(arrived))
            if self._delayed:
                self._try_one_alone()

    def _score_together(self, requests: list[_Request]) -> None:
        had_company = sum(len(request.completions) for request in requests) > 1
        for request, scores in zip(requests, self._score([request.completions for request in requests]), strict=True):
            request.scores = scores
            request.untried.extend(place for place, score in enumerate(scores) if had_company and _hung(score))
            if request.untried:
                self._delayed.appendleft(request)
            else:
                request.finish()

    def _try_one_alone(self) -> None:
        request = self._delayed.popleft()
        if request.reply.cancelled():
            return
        place = request.untried.popleft()
        completion = request.completions[place]
        [[score]] = self._score([[completion]])
        request.scores[place] = score
        request.hung = [*request.hung, completion.prompt_text] if _hung(score) else []
        if request.hung.count(completion.prompt_text) >= _MOST_HUNG_COMPLETIONS:
            request.untried = deque(i for i in request.untried if request.completions[i].prompt != completion.prompt)
        if not request.untried:
            request.finish()
        elif score.timed_out:
            self._delayed.append(request)
        else:
            self._delayed.appendleft(request)

    def _score(self, requests: list[list[Completion]]) -> list[list[Score]]:
        try:
            completions = [completion for request in requests for completion in request]
            scores = iter(self._reward.score(completions) if completions else [])
            return [list(islice(scores, len(request))) for request in requests]
        except Exception as error:  # one client's request must not fail another's, or end the server
            if len(requests) > 1:
                return [self._score([request])[0] for request in requests]
            return [[Score(None, {}, summarize(error))] * len(requests[0])]


def _take_batch(arrived: deque[_Request]) -> list[_Request]:
    batch, samples = [], 0
    while arrived and samples < _BATCH:
        if not (request := arrived.popleft()).reply.cancelled():
            batch.append(request)
            samples += len(request.completions)
    return batch


def _hung(score: Score) -> bool:
    """A rule's time-out is a verdict, 0. A function's is a failure, for which another sample may be to blame."""
    return score.timed_out and score.total is None
