"""Calls a reward function until it answers. `rewards.resilient` is its public face."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any

from .monitor.text import printable, warn

logger = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0  # seconds


class Scores(list[Any]):
    """Rewards, of which those that `failed` are `None`. Any trainer reads them as a plain list."""

    failed: list[bool]


def failures_in(rewards: Sequence[Any]) -> list[bool]:
    return rewards.failed if isinstance(rewards, Scores) else [False] * len(rewards)


def as_list(rewards: Iterable[Any]) -> list[Any]:
    """Unlike `list`, it keeps the note of which ones failed."""
    return rewards if isinstance(rewards, Scores) else list(rewards)


def keeping_failures(rewards: list[Any], *sources: Sequence[Any]) -> list[Any]:
    """`rewards` were worked out from `sources`, and have failed wherever one of those has."""
    failed = [any(row) for row in zip(*map(failures_in, sources), strict=True)]
    if not any(failed):
        return rewards
    scores = Scores(None if has_failed else reward for reward, has_failed in zip(rewards, failed, strict=True))
    scores.failed = failed
    return scores


class Retrier:
    def __init__(self, function: Callable[..., Any], name: str, timeout: float | None, retries: int) -> None:
        self._function, self._name, self._timeout, self._retries = function, name, timeout, retries
        self._reported: set[type] = set()

    def call(self, *args: Any, **kwargs: Any) -> Scores:
        scores = _all_failed(args, kwargs)
        for pause in self._pauses(scores):
            time.sleep(pause)
            try:
                _fill(scores, self._in_time(lambda: as_list(self._function(*args, **kwargs))))
            except Exception as error:
                self._report(error)
        return self._logged(scores, kwargs)

    async def call_async(self, *args: Any, **kwargs: Any) -> Scores:
        scores = _all_failed(args, kwargs)
        for pause in self._pauses(scores):
            await asyncio.sleep(pause)
            try:
                _fill(scores, as_list(await asyncio.wait_for(self._function(*args, **kwargs), self._timeout)))
            except Exception as error:
                self._report(error)
        return self._logged(scores, kwargs)

    def _pauses(self, scores: Scores) -> Iterator[float]:
        for attempt in range(self._retries + 1):
            if any(scores.failed):
                yield attempt and min(_FIRST_PAUSE * 2 ** min(attempt - 1, 16), _LONGEST_PAUSE)

    def _in_time(self, work: Callable[[], list[Any]]) -> list[Any]:
        """Python cannot end a call, so one that is late is left behind in a thread that will not hold up the exit."""
        if self._timeout is None:
            return work()
        outcome: futures.Future[list[Any]] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return outcome.result(self._timeout)

    def _report(self, error: Exception) -> None:
        if type(error) not in self._reported:
            self._reported.add(type(error))
            message = str(error)[:300] or ("no answer in time" if isinstance(error, TimeoutError) else "")
            detail = printable(f"{type(error).__name__}: {message}".removesuffix(": "))
            warn(logger, "The reward %r failed (%s). Later errors of this type are only counted.", self._name, detail)

    def _logged(self, scores: Scores, kwargs: dict[str, Any]) -> Scores:
        if scores and (log_metric := kwargs.get("log_metric")):
            log_metric(f"rewards/{self._name}/failed", sum(scores.failed) / len(scores))
        return scores


def _all_failed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scores:
    rows = next(
        (kwargs[name] for name in ("completions", "prompts", "completion_ids") if name in kwargs),
        args[0] if args else None,
    )
    if rows is None:
        raise TypeError("A reward function is called with completions.")
    scores = Scores([None] * len(rows))
    scores.failed = [True] * len(rows)
    return scores


def _fill(scores: Scores, returned: list[Any]) -> None:
    """`None` is an answer: the function does not apply to that row. NaN and inf are not."""
    if len(returned) != len(scores):
        raise ValueError(f"it returned {len(returned)} rewards for {len(scores)} completions")
    for row, (reward, has_failed) in enumerate(zip(returned, failures_in(returned), strict=True)):
        if scores.failed[row] and not has_failed and (reward is None or math.isfinite(reward)):
            scores[row], scores.failed[row] = reward, False
