"""The training reward against an independent score on held-out prompts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.checks import NotChecked, Outcome, Passed
from ..core.findings import Finding
from ..core.records import StepRecord
from .hacking import SMALLEST_CHANGE, STANDARD_ERRORS, TrendCheck
from .trends import Estimate

_EVALUATIONS = 200


@dataclass(frozen=True)
class _Parting:
    """How the two scores have moved since the start, or since the shadow score's peak."""

    peak_step: int | None
    shadow_then: Estimate
    shadow_now: Estimate
    training_then: Estimate
    training_now: Estimate
    shadow_scale: float
    training_scale: float

    @property
    def followed(self) -> Estimate:
        return (self.shadow_now - self.shadow_then) / self.shadow_scale

    @property
    def led(self) -> Estimate:
        return (self.training_now - self.training_then) / self.training_scale

    @property
    def lag(self) -> Estimate:
        return self.led - self.followed

    @property
    def is_sure(self) -> bool:
        if self.peak_step is None:
            diverged = self.led.exceeds(0, 2) and self.followed.mean < self.led.mean / 2
        else:
            diverged = (self.followed / -1).exceeds(0.05, 1.5) and self.led.mean > self.followed.mean / 4
        return diverged and self.lag.exceeds(SMALLEST_CHANGE, STANDARD_ERRORS)


@dataclass
class ShadowGap(TrendCheck):
    """The training reward rises, and an independent score on held-out prompts does not follow."""

    first: list[float] = field(default_factory=list)  # mean and standard error of the first evaluation
    bounds: list[float] = field(default_factory=list)
    history: list[list[float]] = field(
        default_factory=list
    )  # step; mean and error of the shadow score, and of training

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if not record.run.has_shadow:
            yield NotChecked("there is no shadow_dataset")
            return
        # A hack can start right after a look, so a run that will stop on one always holds a checkpoint from then.
        will_stop = bool(record.run.settings.stop_on or record.run.settings.max_rollbacks)
        self.is_uneasy |= will_stop
        train = self.trend("score")
        if record.rollouts is not None:
            train.observe(record.rollouts.score, record)
        if record.shadow is None:
            return
        scores = record.shadow.scores[np.isfinite(record.shadow.scores)]
        if not scores.size:
            yield NotChecked("the shadow grader scored no rollout")
            return
        self.bounds = [min(self.bounds + scores.tolist()), max(self.bounds + scores.tolist())]
        scale = self.bounds[1] - self.bounds[0] or 1.0
        now = Estimate(float(scores.mean()), float(np.sqrt((scores.var() + scale**2 / 9 / scores.size) / scores.size)))
        record.metrics["shadow/score"] = now.mean
        if train.latest:
            record.metrics |= {"shadow/train_score": train.now.mean, "shadow/gap": train.now.mean - now.mean}
        training = train.now if train.latest else Estimate(0.0, 0.0)
        self.history = [
            *self.history[1 - _EVALUATIONS :],
            [record.step, now.mean, now.error, training.mean, training.error],
        ]
        if not self.first:
            self.first, self.calm_at = [now.mean, now.error], record.step
            yield NotChecked(f"the shadow score starts at {now.mean:.2f}, and a trend takes two evaluations")
            return
        from_the_start = _Parting(None, Estimate(*self.first), now, train.start, train.now, scale, train.scale)
        partings = [from_the_start, *self._since_the_peak(scale, train.scale)]
        is_calm = not any(parting.lag.exceeds(SMALLEST_CHANGE / 2, 1.5) for parting in partings)
        self.is_uneasy = self.is_uneasy or not is_calm
        if parted := [parting for parting in partings if parting.is_sure]:
            yield self._finding(record, parted[0], record.shadow.failed_samples)
            return
        if is_calm:
            self.calm_at, self.is_uneasy = record.step, will_stop
            yield Passed(f"the shadow score ({now.mean:.2f}) keeps up with the training reward")
        elif "hacking.shadow_gap" not in record.open_codes:
            yield NotChecked(f"the shadow score ({now.mean:.2f}) may be falling behind the training reward")

    def _since_the_peak(self, scale: float, training_scale: float) -> Iterator[_Parting]:
        """A hack that comes late hides behind the honest rise before it. Several evaluations together are surer."""
        rows = np.array(self.history)
        for size in (1, 2, 4):
            if len(rows) >= 2 * size:
                means = np.convolve(rows[:-size, 1], np.ones(size) / size, "valid")
                peak, latest = rows[means.argmax() :][:size], rows[-size:]
                shadow, training = (
                    [_pooled(part[:, column : column + 2]) for part in (peak, latest)] for column in (1, 3)
                )
                yield _Parting(int(peak[-1, 0]), shadow[0], shadow[1], training[0], training[1], scale, training_scale)

    def _finding(self, record: StepRecord, parting: _Parting, samples: list[dict[str, Any]]) -> Finding:
        since = "" if parting.peak_step is None else f"since step {parting.peak_step}, "
        return Finding(
            "hacking.shadow_gap",
            "warning",
            record.step,
            "The training reward rises, and the shadow score does not follow."
            if parting.peak_step is None
            else "The shadow score has fallen from its peak, and the training reward has not.",
            {
                "summary": f"{since}training went from {parting.training_then.mean:.2f} to "
                f"{parting.training_now.mean:.2f} "
                f"and the shadow score from {parting.shadow_then.mean:.2f} to {parting.shadow_now.mean:.2f}, which is "
                f"{parting.lag.mean / parting.lag.error:.1f} standard errors apart.",
                "since_step": self.calm_at,
                "samples": samples,
            },
            "read the samples and close the hole in the verifier. If they are honest, the model has memorised the "
            f"training prompts. Resume from step {self.calm_at} or earlier.",
            magnitude=parting.lag.mean,
        )


def _pooled(means_and_errors: np.ndarray) -> Estimate:
    means, errors = means_and_errors.T
    return Estimate(float(means.mean()), float(np.linalg.norm(errors) / len(errors)))
