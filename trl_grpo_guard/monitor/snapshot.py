"""The present state of a run as plain data, for reporters. Importing it needs neither torch nor TRL."""

from dataclasses import astuple, dataclass, field
from typing import Literal

from .findings import Finding
from .text import html_table

Status = Literal["ok", "warning", "error", "not checked"]
PROGRESS = "progress"
RunState = Literal["running", "finished", "stopped", "crashed"]
# The scores by which the best step is chosen, the most trusted first, and what they are called.
SCORES = {"shadow": "shadow score", "evaluation": "evaluation reward", "training": "reward"}


@dataclass(frozen=True)
class Best:
    """The step and the checkpoint to ship.

    Attributes:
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
            text = f"Best step: {step}. No checkpoint{' from before that' if self.before else ''} was found."
        elif self.checkpoint.endswith(f"-{self.step}"):
            text = f"Best checkpoint: checkpoint-{step}."
        else:
            text = f"Best checkpoint: {self.checkpoint}{since} ({name} {self.checkpoint_score:.3g})."
            text += f" The best step was {self.step} ({self.score:.3g})."
        if self.enough_at is not None:
            text += f" The run could have stopped at step {self.enough_at}: what it gained since is within the noise."
        return text


@dataclass(frozen=True)
class Link:
    """One line of the verdict."""

    name: str
    status: Status
    detail: str


@dataclass(frozen=True)
class Verdict:
    """The run's health, link by link: first whether it learns, then the rest in the order of diagnosis.

    Attributes:
        status: That of the worst link. It is `ok` only with proof that the run learns.
        lead: The code of the finding to fix first, if there is one.
        is_healthy: The run has ended, and its status is `ok`.
        remarks: Those of the notes that do not follow from the findings.
        best: The step and the checkpoint to ship, once there is a score.
        still_open: The `Finding.key` of each open warning and error.
    """

    step: int
    headline: str
    links: list[Link]
    status: Status
    notes: list[str] = field(default_factory=list)
    lead: str = ""
    is_healthy: bool = False
    remarks: list[str] = field(default_factory=list)
    best: Best | None = None
    still_open: list[tuple[str, str]] = field(default_factory=list)

    def has_cleared(self, finding: Finding) -> bool:
        """Whether the finding is a problem that was over when this verdict was formed."""
        return finding.is_problem and finding.step <= self.step and finding.key not in self.still_open

    def __str__(self) -> str:
        lines = [self.title]
        lines += [f"  {link.name:<10}{link.status:<13}{link.detail}" for link in self.links]
        return "\n".join(lines + [f"  {note}" for note in self.footnotes])

    def _repr_html_(self) -> str:
        above = "\n".join([self.title, *self.footnotes])
        return html_table(["link", "status", "detail"], map(astuple, self.links), above)

    @property
    def title(self) -> str:
        return f"Guard verdict at step {self.step}: {self.headline}"

    @property
    def footnotes(self) -> list[str]:
        return [str(self.best), *self.notes] if self.best else self.notes


def status_of(links: list[Link]) -> Status:
    for status in ("error", "warning"):
        if any(link.status == status for link in links):
            return status
    return "ok" if any(link.name == PROGRESS and link.status == "ok" for link in links) else "not checked"


@dataclass(frozen=True)
class TaskEntry:
    """One task of the ledger.

    Attributes:
        task: The `task_column` value, or `row N`.
        status: `learning`, `staged`, `resting`, `mastered` or `blocked`.
        stage: The current stage, counted from 1. It equals `stages` on the real task.
        stages: The number of stages, the real task included.
        hinted: Whether the stage is being practised with a hint.
        success_rate: Over recent groups of the real task. Stages never count.
        groups: Groups generated, stages and reviews included.
        skipped: Times that one of its rows was passed over because of its status.
        last_step: The step of its latest group.
        solved_step: The step at which a rollout first succeeded on the real task.
        groups_unsolved: Groups generated before that, stages included.
        staged_steps: Steps on which it was drawn while in its stages.
        skipped_while: The statuses that it had when it was passed over, such as `staged or mastered`.
        blocked_because: Empty unless it is blocked.
    """

    task: str
    status: str
    stage: int
    stages: int
    hinted: bool
    success_rate: float | None
    groups: int
    skipped: int
    last_step: int
    solved_step: int | None = None
    groups_unsolved: int = 0
    staged_steps: int = 0
    skipped_while: str = ""
    blocked_because: str = ""


@dataclass(frozen=True)
class TokenRow:
    """One completion, token by token. `log_ratios` is trainer − sampler, `None` where it was not measured."""

    prompt: str
    tokens: list[str]
    log_ratios: list[float | None]
    trained: list[bool]


@dataclass(frozen=True)
class WorstToken:
    """A token on which sampler and trainer disagree most, with the text before it."""

    row: int
    position: int
    context: str
    token: str
    sampler_logp: float | None  # None where a stored one was not finite
    trainer_logp: float | None


@dataclass(frozen=True)
class Snapshot:
    """What `guard/snapshot.json` holds.

    Attributes:
        state: `running` until the run ends, and for good if it is killed.
        written_at: Seconds since the epoch.
        gap_histogram: `edges` and `counts` of |trainer − sampler| over all ranks; the edges are log-spaced.
        ratio_histogram: `edges` and `counts` of trainer / sampler over all ranks; the end bins take the tails.
        routes: Groups by route since the start of the run.
        task_counts: Tasks by status, over the whole ledger.
        tasks: Some of the ledger, those in most need of attention first.
    """

    step: int
    max_steps: int
    state: RunState
    written_at: float
    verdict: Verdict
    gap_histogram: dict[str, list[float]] = field(default_factory=dict)
    ratio_histogram: dict[str, list[float]] = field(default_factory=dict)
    routes: dict[str, int] = field(default_factory=dict)
    task_counts: dict[str, int] = field(default_factory=dict)
    tasks: list[TaskEntry] = field(default_factory=list)
    token_rows: list[TokenRow] = field(default_factory=list)
    worst_tokens: list[WorstToken] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        return self.state in ("finished", "stopped")
