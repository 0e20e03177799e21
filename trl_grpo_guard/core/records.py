"""What one optimizer step did, gathered from all ranks. Every rank holds the same record and decides from it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .facts import RunFacts
from .logged import Logged
from .rollouts import Rollouts


@dataclass(frozen=True)
class Cause:
    """A confirmed reason for the gap. `effect` is the mean change in log-prob that it makes by itself."""

    code: str
    effect: float
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class GapDiagnosis:
    """The outcome of the experiments on a few rows."""

    gap: float
    remaining: float  # with every cause undone
    noise_floor: float
    causes: list[Cause]
    ruled_out: list[str]
    profile: dict[str, Any] = field(default_factory=dict)  # worst tokens; gap by position, probability and turn
    not_run: str = ""  # why there were no experiments


@dataclass(frozen=True)
class Update:
    """What the optimizer did."""

    non_finite: bool = False
    skipped: bool = False
    gradient_not_checked: str = ""  # the reason
    changed_share: float | None = None  # of sampled weights that had a gradient
    saved_batch: str | None = None


@dataclass(frozen=True)
class ShadowResult:
    scores: np.ndarray  # one for each shadow prompt
    failed_samples: list[dict[str, Any]]


@dataclass(frozen=True)
class KLEvidence:
    """The KL from the reference, as means over the step's tokens."""

    value: float  # after `kl_clamp`
    bulk: float  # uncapped, of all tokens but the spikes
    excess: float  # what the spikes add to that
    spikes: int
    largest: float
    beta: float


@dataclass(frozen=True)
class LossEvidence:
    """What the forward passes of the loss showed."""

    tokens: int
    approx_kl: float = 0.0  # from the policy that sampled the batch
    clipped: float = 0.0
    kl: KLEvidence | None = None
    correction: tuple[np.ndarray, np.ndarray] | None = None  # by length: the rows, and the weight that they keep
    filler: tuple[int, float] | None = None  # trained tokens that no sampler chose: their count and mean log-prob


@dataclass(frozen=True)
class RoutingEvidence:
    passed_over: dict[str, int]  # rows not drawn as the real task: mastered, unsolved
    newly_blocked: list[str]
    blocked: int


@dataclass
class StepRecord:
    """What a check sees. The public fields are those down to `run`.

    Attributes:
        step: The optimizer step, counted from 1.
        final: Whether the run ends here.
        metrics: This step's `guard/` metrics, without the prefix. What a check adds is logged too.
        rollouts: The groups generated for this step, or `None` when it reuses earlier ones or there are only logs.
        run: The settings, and the names of the reward and behaviour functions.
    """

    step: int
    final: bool
    metrics: dict[str, float]
    rollouts: Rollouts | None
    run: RunFacts
    logged: Logged = field(default_factory=Logged)
    loss: LossEvidence | None = None  # None when no token was trained
    diagnosis: GapDiagnosis | None = None
    reference_gap: tuple[float, float] | None = None  # before any update: the gap, and its noise floor
    update: Update | None = None  # None when only diagnosing
    shadow: ShadowResult | None = None
    routing: RoutingEvidence | None = None  # with a ledger
    open_codes: frozenset[str] = frozenset()

    @property
    def passed_over(self) -> dict[str, int]:
        return self.routing.passed_over if self.routing else {}

    def is_due(self, every: int) -> bool:
        """Periodic checks also run at the first step and the last, so that a short run gets a verdict."""
        before = self.step - self.logged.steps
        return self.final or (before < self.step and (before == 0 or before // every < self.step // every))
