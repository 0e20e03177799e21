"""What the doctor needs of a trainer. An adapter gives it a `Trainer`, and the doctor sees nothing else of it."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from ..monitor.findings import Finding
from ..monitor.records import StepRecord, Update
from ..monitor.rollouts import Rollouts
from ..monitor.watch import Watch
from ..routing.assembly import Ranks

Row = dict[str, Any]
Numbered = tuple[int, Row]
# What a batch is sampled for: the rewards alone, the checks too, or also the loss.
Purpose = Literal["rewards", "checks", "loss"]


@dataclass(frozen=True)
class Setup:
    """Attributes:
    step: The optimizer step that would come next.
    groups: In one generation, over all ranks.
    has_dataset: False where an environment makes the tasks, and `dataset` holds only placeholders.
    longest_prompt: In tokens, where a longer one would make the sampler raise.
    """

    output_dir: Path
    seed: int
    step: int
    groups: int
    dataset: Any
    has_dataset: bool
    has_environments: bool
    longest_prompt: int | None
    reward_funcs: Sequence[Any]
    shadow_rows: Sequence[Row]
    has_grader: bool
    shows_progress: bool


@dataclass(frozen=True)
class Sampled:
    rollouts: Rollouts  # of all ranks
    arguments: dict[str, Any]  # what this rank's reward functions were given
    record: StepRecord | None  # what the loss showed
    tool_calls: float  # for each rollout
    tool_failures: float  # their share of the calls


class Scorer(Protocol):
    errors: dict[int, str]  # the first exception of each reward function

    def cost(self, rows: int, completions: int) -> tuple[int, int]:
        """The calls that each rank makes of a function, and the completions that all of them score."""

    def __call__(
        self, groups: Sequence[tuple[dict[str, Any], list[Any]]], functions: Collection[int], isolate: bool
    ) -> list[np.ndarray]:
        """For each row and its completions, rewards of (completions, F): NaN if unscored, −inf where it raised.

        With `isolate`, a call that raises is made again for each completion alone.
        """


class Trainer(Protocol):
    """Every rank calls each method, in the same order. None changes the weights or the run's own state."""

    setup: Setup
    ranks: Ranks
    watch: Watch  # of the diagnosis, so the run's findings and checks stay as they are

    def ready(self, planned_steps: int | None) -> AbstractContextManager[None]:
        """The model can sample and score in here."""

    def seeded(self, seed: int | None = None) -> AbstractContextManager[None]:
        """The random streams are put back afterwards."""

    def sample(self, rows: list[Row], purpose: Purpose) -> Sampled:
        """One rollout for each of this rank's rows. Extra fields of the rollout code are put into the rows."""

    def grade(self, arguments: dict[str, Any]) -> np.ndarray:
        """The shadow grader's scores of this rank's rollouts."""

    def new_scorer(self) -> Scorer: ...

    def count_tokens(self, prompt: Any) -> int: ...

    def planned_steps(self, rows: int | None) -> int | None: ...

    def planned_update(self) -> Update:
        """What is known of the update without making one."""

    def identity(self) -> list[Any]:
        """All that decides a row's result, so that an interrupted audit goes on only where it is the same."""

    def find_overlap(self) -> list[Finding]:
        """Shadow rows that are in the training set."""

    def hidden_faults(self) -> Iterable[Finding]:
        """Those of the model and its settings, which rollouts would show only after an update."""

    def notes(self) -> list[str]:
        """Sentences to put under the verdict."""
