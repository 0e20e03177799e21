"""What the engine asks of whoever runs the loop."""

from dataclasses import dataclass
from typing import Any

from .findings import Finding


@dataclass(frozen=True)
class Rollback:
    """Attributes:
    factor: What it does to the learning rate.
    findings: Those of the abandoned steps, as stored, with no quoted text.
    rate_by_hand: The `resume_learning_rate` that the abandoned steps had.
    """

    from_step: int
    to_step: int
    checkpoint: str
    cause: str
    factor: float
    findings: list[dict[str, Any]]
    rate_by_hand: float | None = None

    def notice(self, count: int, allowed: int, rate: float) -> Finding:
        """`rate` is the peak learning rate from here on."""
        lost = self.from_step - self.to_step
        return Finding(
            "guard.rolled_back",
            "info",
            self.to_step,
            f"After {self.cause} at step {self.from_step}, the run went back to {self.checkpoint}, and goes on with "
            f"fresh samples at {self.factor:g} times the learning rate.",
            {
                "summary": f"that costs {lost:,} steps, and the rate now peaks at {rate:.3g}. This is rollback "
                f"{count} of "
                f"{max(allowed, count)}.",
                "from_step": self.from_step,
                "to_step": self.to_step,
                "steps_lost": lost,
                "checkpoint": self.checkpoint,
                "cause": self.cause,
                "learning_rate": rate,
            },
            "none needed. The next such run may do better with the lower rate from the start.",
            subject=str(count),
        )


@dataclass(frozen=True)
class Decision:
    """Attributes:
    findings: Those that are new at this step.
    stop: The finding for which to save a checkpoint and stop, or `None` to go on.
    beta: The KL coefficient for the next step, where the guard steers it.
    roll_back: The checkpoint to go back to, and why.
    weights_are_spoiled: Whether they hold inf or NaN, so that no checkpoint should be saved of them.
    learning_rate: The peak of the schedule from the next step on, where the guard steers it.
    """

    findings: tuple[Finding, ...] = ()
    stop: Finding | None = None
    beta: float | None = None
    roll_back: Rollback | None = None
    weights_are_spoiled: bool = False
    learning_rate: float | None = None
