"""What the engine asks of whatever chooses the prompts, and the plainest such chooser."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..monitor.records import RoutingEvidence
from ..monitor.rollouts import Rollouts
from .feeds import Feed
from .ledger import NO_HINT, Ledger
from .stages import Row


@dataclass(frozen=True)
class Draw:
    """The prompt of one group."""

    row: Row
    kind: str = "fresh"
    key: int = 0
    name: str = ""
    stage: int = 0
    hint: int = NO_HINT
    hints: int = 0
    position: int = 0
    keeps_kl: bool = False  # If all its rollouts fail, the group stays in the loss for the KL term alone.
    about_stage: str = ""
    is_scored_in_part: bool = False  # A stage with the whole task's prompt, so only its scoring can be easier.


class Scheduler(Protocol):
    """Chooses the next prompts. Every rank runs the same one on the same gathered rewards, so all agree."""

    @property
    def feed(self) -> Feed: ...

    @property
    def ledger(self) -> Ledger | None: ...

    def begin_batch(self, step: int, tools: Sequence[str]) -> None: ...

    def draw(self, count: int, multiple_of: int, refill: bool) -> list[Draw]:
        """At most `count` prompts: all of them or a multiple of `multiple_of`. Only a refill may get none."""

    def observe(self, draws: Sequence[Draw], rollouts: Rollouts) -> None:
        """Learn from the round that was last drawn, and set the route of its blocked groups."""

    def report(self) -> tuple[RoutingEvidence | None, dict[str, float]]:
        """What it has done since the last report: evidence for the checks, and metrics."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class UniformScheduler:
    """Takes rows as they come. With refills this is DAPO's dynamic sampling (arXiv 2503.14476, section 3.2)."""

    ledger = None

    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def begin_batch(self, step: int, tools: Sequence[str]) -> None:
        self.feed.hold_only(())
        self.feed.forget_latest()

    def draw(self, count: int, multiple_of: int, refill: bool) -> list[Draw]:
        positions = [self.feed.advance() for _ in range(count)]
        for position in positions:
            self.feed.mark_tried(position)
        return [Draw(self.feed.row(position), position=position) for position in positions]

    def observe(self, draws: Sequence[Draw], rollouts: Rollouts) -> None:
        pass

    def report(self) -> tuple[None, dict[str, float]]:
        return None, {}

    def state_dict(self) -> dict[str, Any]:
        return {"feed": self.feed.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.feed.load_state_dict(state["feed"], ())
