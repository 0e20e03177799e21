"""Does any rollout succeed?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..core.checks import Check, NotChecked, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from ..core.scores import is_correct


@dataclass
class PathToSuccess(Check):
    link = "path"
    needs = Evidence.ROLLOUTS
    periodic = True
    rollouts: int = 0  # since the last look
    successes: int = 0
    ever_succeeded: bool = False
    best: float | None = None

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        settings = record.run.settings
        if not settings.success_is_defined:
            yield NotChecked("set success_threshold to say which reward is a success")
            return
        if record.rollouts is not None:
            scores = record.rollouts.score[record.rollouts.kinds != "stage"]
            scores = scores[np.isfinite(scores)]
            self.rollouts += scores.size
            self.successes += int(is_correct(scores, settings).sum())
            self.best = max(scores.tolist() + ([] if self.best is None else [self.best]), default=None)
        first_success = self.successes > 0 and not self.ever_succeeded
        is_dead = "signal.weak" in record.open_codes and "path.none" not in record.open_codes
        is_news = (
            first_success
            or (self.successes > 0 and "path.none" in record.open_codes)
            or (is_dead and not self.ever_succeeded and self.rollouts >= 64)
        )
        if not (record.is_due(settings.path_steps) or is_news) or not self.rollouts:
            return
        if self.successes:
            self.ever_succeeded = True
            yield Passed(f"{self.successes:,} of the latest {self.rollouts:,} rollouts succeeded")
        elif self.rollouts < 64 and record.step == 1 and not record.final:
            yield NotChecked(f"none of {self.rollouts} rollouts succeeded, which is too few to tell")
            return
        elif self.ever_succeeded and self.rollouts < 256:
            yield Passed(f"rollouts have succeeded, though none of the latest {self.rollouts}")
            return
        else:
            yield Finding(
                "path.none",
                "warning",
                record.step,
                f"No rollout {'succeeds any more' if self.ever_succeeded else 'has succeeded'}, so training can only "
                "favour the least bad failure.",
                {
                    "summary": f"0 of {self.rollouts:,} reached success_threshold={settings.success_threshold:g}; the "
                    f"best reward so far is {self.best:.3g}.",
                    "samples": [record.rollouts.sample(0)] if record.rollouts else [],
                },
                "try the verifier on a known good completion, and check tools and length limits. Then warm-start "
                "the model, or use group_routing with stages or hints.",
            )
        self.rollouts = self.successes = 0
