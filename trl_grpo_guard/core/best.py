"""Which step and which checkpoint of a run to ship."""

from dataclasses import dataclass

# The scores by which that is chosen, the most trusted first, and what they are called.
SCORES = {"shadow": "shadow score", "evaluation": "evaluation reward", "training": "reward"}


@dataclass(frozen=True)
class Best:
    """Attributes:
    by: A key of `SCORES`.
    score: The smoothed score at `step`.
    checkpoint: The name of the best checkpoint that exists, and `checkpoint_score` the smoothed score at its step.
    before: The code of the collapse or hack that rules out later steps.
    enough_at: The step from which the run gained nothing that can be told from noise.
    """

    by: str
    step: int
    score: float
    checkpoint: str | None = None
    checkpoint_score: float | None = None
    before: str | None = None
    enough_at: int | None = None

    def __str__(self) -> str:
        name, since = SCORES.get(self.by, self.by), f", from before {self.before} began" if self.before else ""
        step = f"{self.step}{since} ({name} {self.score:.3g})"
        if self.checkpoint is None:
            text = f"Best step: {step}. No checkpoint{' from before that' * bool(self.before)} was found."
        elif self.checkpoint.endswith(f"-{self.step}"):
            text = f"Best checkpoint: checkpoint-{step}."
        else:
            text = f"Best checkpoint: {self.checkpoint}{since} ({name} {self.checkpoint_score:.3g})."
            text += f" The best step was {self.step} ({self.score:.3g})."
        stop = f" The run could have stopped at step {self.enough_at}: what it gained since is within the noise."
        return text + stop * (self.enough_at is not None)
