"""The training reward against an independent score on held-out prompts.

There may be only two evaluations, too few for a test of a curve. But the sampling error of each is known.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from .base import Doubt, NotChecked, Outcome, Passed, check
from .hacking import SMALLEST_CHANGE
from .measurements import dataset_mean

_SURE, _POSSIBLE = 3.5, 1.5  # standard errors. The test is repeated all through a run, so the usual 2 would cry wolf.
_TRAINING_STEPS, _TRAINING_GROUPS = 8, 48  # The training score at an evaluation is the mean over the shorter of these.
_GROUP_STD = 0.35  # of the score's range, which is near the most that it can be


class _Move(NamedTuple):
    """Of one score. `change` and `error` are shares of its range."""

    before: float
    after: float
    change: float
    error: float


class _Gap(NamedTuple):
    """How the two scores have moved since the start, or since the shadow score's peak."""

    peak_step: int | None
    training: _Move
    shadow: _Move

    @property
    def lag(self) -> float:
        return self.training.change - self.shadow.change

    @property
    def errors(self) -> float:
        return self.lag / math.hypot(self.training.error, self.shadow.error)

    @property
    def is_possible(self) -> bool:
        return self.lag > SMALLEST_CHANGE / 2 and self.errors > _POSSIBLE

    @property
    def is_sure(self) -> bool:
        led, followed = self.training, self.shadow
        if self.peak_step is None:
            has_parted = led.change > 2 * led.error and followed.change < led.change / 2
        else:
            has_parted = -followed.change > max(0.05, _POSSIBLE * followed.error) and led.change > followed.change / 4
        return has_parted and self.lag > SMALLEST_CHANGE and self.errors > _SURE


def measure(history: History, record: StepRecord) -> None:
    """`score at shadow` is the training score at each evaluation."""
    if not record.run.has_shadow:
        return
    if record.rollouts is not None:
        history.add("score", *dataset_mean(history, "score", record.rollouts.score))
    if record.shadow is None or (shadow := history["shadow"]).end != record.step:
        return
    score = history["score"]
    training = min(score.recent(_TRAINING_STEPS), score.recent(3, _TRAINING_GROUPS), key=lambda each: each.steps)
    history.add("score at shadow", training.mean, training.weight)
    record.metrics["shadow/score"] = shadow.latest
    if training.weight:
        record.metrics |= {"shadow/train_score": training.mean, "shadow/gap": training.mean - shadow.latest}


@check("hacking", Evidence.MODEL, looks_back=True)
def shadow_gap(history: History) -> Iterator[Outcome]:
    shadow, result, settings = history["shadow"], history.latest.shadow, history.facts.settings
    if not history.facts.has_shadow:
        yield NotChecked("there is no shadow_dataset")
    if result is None:
        return
    if shadow.end != history.latest.step:
        yield NotChecked("the shadow grader scored no rollout")
        return
    steps = [int(step) for step in shadow.steps]
    calm_at = next(step for step in reversed(steps) if not any(gap.is_possible for gap in _gaps(history, step)))
    # A hack can start right after a look, so a run that will stop on one always holds a checkpoint from then.
    if calm_at < steps[-1] or settings.stop_on or settings.max_rollbacks:
        yield Doubt(calm_at)
    if len(steps) == 1:
        yield NotChecked(f"the shadow score starts at {shadow.latest:.2f}, and a trend takes two evaluations")
    elif calm_at == steps[-1]:
        yield Passed(f"the shadow score ({shadow.latest:.2f}) keeps up with the training reward")
    elif (gap := next((gap for gap in _gaps(history, steps[-1]) if gap.is_sure), None)) is None:
        yield NotChecked(
            f"the shadow score ({shadow.latest:.2f}) may be falling behind the training reward", is_a_doubt=True
        )
    else:
        yield Finding(
            "hacking.shadow_gap",
            "warning",
            history.step,
            "The training reward rises, and the shadow score does not follow."
            if gap.peak_step is None
            else "The shadow score has fallen from its peak, and the training reward has not.",
            {
                "summary": f"{'' if gap.peak_step is None else f'since step {gap.peak_step}, '}training went from "
                f"{gap.training.before:.2f} to {gap.training.after:.2f} and the shadow score from "
                f"{gap.shadow.before:.2f} to {gap.shadow.after:.2f}, which is {gap.errors:.1f} standard errors apart.",
                "since_step": calm_at,
                "samples": result.failed_samples,
            },
            "read the samples and close the hole in the verifier. If they are honest, the model has memorised the "
            f"training prompts. Resume from step {calm_at} or earlier.",
            magnitude=gap.lag,
        )


def _gaps(history: History, until: int) -> Iterator[_Gap]:
    """A hack that comes late hides behind the honest rise before it. Several evaluations together are surer."""
    shadow, score = history["shadow"].part(until=until), history["score"]
    if len(shadow) < 2 or not score.count:
        return
    steps = [shadow.start, *shadow.steps]

    def move(name: str, then: tuple[float, float], now: tuple[float, float], at_start: bool = False) -> _Move:
        span, series = history.span(name) or 1.0, history["shadow" if name == "shadow" else "score at shadow"]
        before, after = series.between(*then), series.between(*now)
        if at_start:  # The first evaluation has only one step of training beside it.
            before = score.between(score.start, max(score.start + 3, score.steps[0]))
        stds = [_GROUP_STD] * 2
        if name == "shadow":  # Equal scores do not prove that there is no spread.
            spreads = (history["spread/shadow"].between(*each) for each in (then, now))
            stds = [math.sqrt((each.mean / span) ** 2 + _GROUP_STD**2 / each.weight) for each in spreads]
        error = math.sqrt(sum(std**2 / (each.weight or 1) for std, each in zip(stds, (before, after), strict=True)))
        return _Move(before.mean, after.mean, (after.mean - before.mean) / span, error)

    first, last = (steps[0], steps[1]), (steps[-2], steps[-1])
    yield _Gap(None, move("score", first, last, at_start=True), move("shadow", first, last))
    for size in (size for size in (1, 2, 4) if len(shadow) >= 2 * size):
        best = int(np.argmax(shadow.smoothed(size)[:-size]))
        peak, latest = (steps[best], steps[best + size]), (steps[-1 - size], steps[-1])
        yield _Gap(int(peak[1]), move("score", peak, latest), move("shadow", peak, latest))
