"""Chooses the next prompts. Every rank runs the same scheduler on the same gathered rewards, so all agree."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.errors import InputError
from ..core.rollouts import Rollouts, as_sample
from ..core.scores import moments, successes
from ..core.settings import RunSettings, did_you_mean
from .feeds import Feed, content_key
from .ledger import NO_HINT, Ledger, Status, Task, encode_name
from .lifecycle import Attempt, Lifecycle
from .queues import Allowance, DueQueue
from .stages import Ladder, Row

# Bounds the time that a step spends on looking for a row worth a group.
ROWS_SCANNED_PER_GROUP = 64
# Where each row is a task, the last few unmastered rows can fill every batch, so that the model overfits them and loses
# the rest. While reviews show that, this bounds how much more often than in plain sampling a row comes round.
ROWS_SCANNED_WHILE_FORGETTING = 4
REVIEWS_TO_END_FORGETTING = 64  # passed in a row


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


class UniformScheduler:
    """Takes rows as they come. With refills this is DAPO's dynamic sampling (arXiv 2503.14476, section 3.2)."""

    ledger: Ledger | None = None

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.passed_over: Counter[str] = Counter()
        self.newly_blocked: list[str] = []

    def begin_batch(self, step: int, tools: Sequence[str]) -> None:
        self.feed.hold_only(())

    def draw(self, count: int, multiple_of: int, refill: bool) -> list[Draw]:
        """At most `count` prompts: all of them or a multiple of `multiple_of`. Only a refill may get none."""
        positions = [self.feed.advance() for _ in range(count)]
        for position in positions:
            self.feed.mark_tried(position)
        return [Draw(self._row(position)) for position in positions]

    def observe(self, draws: Sequence[Draw], rollouts: Rollouts) -> None:
        """Learn from one round, and set the route of its blocked groups."""

    def state_dict(self) -> dict[str, Any]:
        return {"feed": self.feed.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.feed.load_state_dict(state["feed"], ())

    def _row(self, position: int) -> Row:
        row = self.feed.row(position)
        assert row is not None
        return row


class LedgerScheduler(UniformScheduler):
    """Spends rollouts on what can be learned now, and keeps the rest in view with reviews and retries."""

    ledger: Ledger

    def __init__(self, feed: Feed, ladder: Ladder, settings: RunSettings, groups_per_batch: int) -> None:
        super().__init__(feed)
        self.ledger = Ledger(settings.ledger_capacity)
        self._ladder, self._task_column, self._lifecycle = ladder, settings.task_column, Lifecycle(settings)
        self._settings = settings
        waiting = (Status.MASTERED, Status.BLOCKED, Status.STAGED)
        self._queues: dict[int, DueQueue] = {status: DueQueue(settings.replay_capacity) for status in waiting}
        self._reviews = Allowance(settings.replay_fraction * groups_per_batch)
        self._practice = Allowance(settings.stage_fraction * groups_per_batch)
        self._tools: list[str] | None = None
        self._step = self._reviews_to_pass = 0

    def begin_batch(self, step: int, tools: Sequence[str]) -> None:
        self._step = step
        self._reviews.renew()
        self._practice.renew()
        if self._tools is not None and sorted(tools) != self._tools:
            for task in self.ledger.tasks_with(Status.BLOCKED):
                self._lifecycle.unblock(task)
                self._file(task)
                self._queues[Status.STAGED].push(task.key, due=0)
        self._tools = sorted(tools)
        if self.feed.rows_held() > 2 * sum(map(len, self._queues.values())) + 256:
            self.feed.hold_only(self._waiting_positions())

    def draw(self, count: int, multiple_of: int, refill: bool) -> list[Draw]:
        draws: list[Draw] = []
        if not refill:
            draws += self._due(Status.MASTERED, self._reviews, count)
            draws += self._due(Status.BLOCKED, Allowance(1, balance=1), count - len(draws))
            draws += self._due(Status.STAGED, self._practice, count - len(draws))
        forgetting = self._task_column is None and self._reviews_to_pass > 0
        for _ in range((ROWS_SCANNED_WHILE_FORGETTING if forgetting else ROWS_SCANNED_PER_GROUP) * count):
            if len(draws) == count:
                break
            draws += self._visit(self.feed.advance())
        if forgetting and self._settings.replay_fraction and self.ledger.has_work():
            # Room that no other row can use goes to reviews, as an update from one or two groups is mostly noise.
            draws += self._early_reviews(count - len(draws))
        # With too little to learn from, the batch shrinks to what the ranks can share, and idle work fills that up.
        size = min(count, multiple_of * math.ceil(max(len(draws), not refill) / multiple_of))
        draws += self._early_reviews(size - len(draws))
        while len(draws) < size:
            position = self.feed.advance()
            draws.append(self._draw_row(self._task_at(position), position, staged=False))
        return draws

    def observe(self, draws: Sequence[Draw], rollouts: Rollouts) -> None:
        count, reward, std = moments(rollouts.total)
        judged, success, _ = moments(successes(rollouts.score, self._settings))
        for group, draw in enumerate(draws):
            task = self.ledger.get(draw.key)
            if task is None:  # Its entry was reused within this very batch.
                continue
            # Where the success reward does not apply, a group may train, but says nothing of its task.
            route = rollouts.routes[group] if judged[group] else "unscored"
            error = std[group] / math.sqrt(max(count[group], 1))
            real = draw.kind != "stage"
            attempt = Attempt(
                route, success[group], reward[group], error, draw.stage, draw.hint, draw.hints, real, self._step
            )
            if draw.kind == "review" and route != "unscored":
                passed = route == "mastered"
                self._reviews_to_pass = max(self._reviews_to_pass - 1, 0) if passed else REVIEWS_TO_END_FORGETTING
            was_blocked = task.status == Status.BLOCKED
            if self._lifecycle.observe(task, attempt) == "blocked":
                rollouts.routes[group] = "blocked"
                self.newly_blocked += [] if was_blocked else [task.label]
            self._file(task)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "ledger": self.ledger.state_dict(),
            "queues": {Status(status).name.lower(): queue.state_dict() for status, queue in self._queues.items()},
            "review_balance": self._reviews.balance,
            "practice_balance": self._practice.balance,
            "reviews_to_pass": self._reviews_to_pass,
            "tools": self._tools,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "ledger" in state:
            self.ledger.load_state_dict(state["ledger"])
            for name, entries in state["queues"].items():
                self._queues[Status[name.upper()]].load_state_dict(entries)
            self._reviews.balance, self._practice.balance = state["review_balance"], state["practice_balance"]
            self._tools, self._reviews_to_pass = state["tools"], state["reviews_to_pass"]
        self.feed.load_state_dict(state["feed"], self._waiting_positions())

    def _visit(self, position: int) -> list[Draw]:
        """Draw the row under the cursor, or pass over it for a reason that the ledger keeps."""
        task = self._task_at(position)
        if task.status in (Status.MASTERED, Status.BLOCKED) or (task.status == Status.RESTING and task.rest):
            task.skipped += 1
            task.rest = max(task.rest - 1, 0)
            self.ledger.put(task)
            self.passed_over["mastered" if task.status == Status.MASTERED else "unsolved"] += 1
            if task.status in self._queues and task.key not in self._queues[task.status]:
                self._file(task)
            return []
        staged = not task.on_real_task and (self._practice.available or not self.feed.has_unseen_rows)
        draw = self._draw_row(task, position, staged)
        if draw.kind == "stage":
            self._practice.spend()
            self.passed_over["unsolved"] += 1
        return [draw]

    def _early_reviews(self, count: int) -> list[Draw]:
        return self._due(Status.MASTERED, Allowance(0, balance=count), count, early=True)

    def _due(self, status: Status, allowance: Allowance, most: int, early: bool = False) -> list[Draw]:
        draws: list[Draw] = []
        while allowance.available and len(draws) < most:
            key = self._queues[status].pop(math.inf if early else self._step)
            if key is None:
                break
            task = self.ledger.get(key)
            if task is not None and self.feed.row(task.position) is not None and self._key(task.position) == key:
                draws.append(self._draw_row(task, task.position, staged=True, from_queue=True))
                allowance.spend()
        return draws

    def _draw_row(self, task: Task, position: int, staged: bool, from_queue: bool = False) -> Draw:
        stages = self._ladder.stages(self._row(position), position)
        if len(stages) > task.stages:  # Rows of one task may differ in how many stages they have.
            task.stage = len(stages) - 1 if task.stage == task.stages - 1 else task.stage
            task.stages = len(stages)
        self.ledger.put(task)
        stage, hint = (task.stage, task.hint) if staged else (task.stages - 1, NO_HINT)
        row = stages[min(stage, len(stages) - 1)]
        hints = self._ladder.hints(row)
        row = hints[min(hint, len(hints) - 1)] if hints and hint != NO_HINT else row
        if row is not stages[-1]:
            kind = "stage"
        elif task.status == Status.MASTERED:
            kind = "review"
        else:
            kind = "retry" if from_queue or task.status == Status.BLOCKED else "fresh"
        if not from_queue:
            self.feed.mark_tried(position)
        return Draw(row, kind, task.key, task.label, stage, hint, len(hints))

    def _task_at(self, position: int) -> Task:
        key = self._key(position)
        task = self.ledger.get(key)
        if task is None:
            task = Task(key, encode_name(self._name(position)), position)
        task.position = position
        return task

    def _name(self, position: int) -> str:
        """Names reach dashboards and checkpoints, so one that is much of the prompt gives way to the row's number."""
        if self._task_column is not None:
            row = self._row(position)
            name, prompt = str(row[self._task_column]), row.get("prompt") or ""
            text = as_sample(prompt, "")["prompt"]
            if self._task_column != "prompt" and not (name in text and len(name) > min(20, len(text) / 2)):
                return name
        return f"row {position}"

    def _key(self, position: int) -> int:
        if key := self.feed.known_key(position):
            return key
        row, column = self._row(position), self._task_column
        if column is not None and column not in row:
            raise InputError(f"task_column={column!r} is not in the dataset.{did_you_mean(column, list(row))}")
        key = content_key(row if column is None else row[column])
        self.feed.remember_key(position, key)
        return key

    def _file(self, task: Task) -> None:
        self.ledger.put(task)
        for status, queue in self._queues.items():
            if status == task.status:
                queue.push(task.key, self._step + (1 if status == Status.STAGED else task.interval))
            else:
                queue.discard(task.key)

    def _waiting_positions(self) -> set[int]:
        tasks = (self.ledger.get(key) for queue in self._queues.values() for key in queue)
        return {task.position for task in tasks if task is not None}
