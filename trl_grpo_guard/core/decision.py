"""What the engine asks of whoever runs the loop."""

from dataclasses import dataclass

from .findings import Finding


@dataclass(frozen=True)
class Decision:
    """Attributes:
    findings: Those that are new at this step.
    stop: The finding for which to save a checkpoint and stop, or `None` to go on.
    weights_are_spoiled: Whether they hold inf or NaN, so that no checkpoint should be saved of them.
    beta: The KL coefficient for the next step, where the guard steers it.
    """

    findings: tuple[Finding, ...] = ()
    stop: Finding | None = None
    beta: float | None = None
    weights_are_spoiled: bool = False
