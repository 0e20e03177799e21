"""Chooses the next prompts. Every rank runs the same scheduler on the same gathered rewards, so all agree.

For each batch, call `begin_batch`, and then `draw` and `observe` for the first round and for each refill.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from ..monitor.records import GivenUp, RoutingEvidence
from ..monitor.rollouts import Rollouts, moments, successes
from ..settings import RunSettings
from .batches import rounded_up
from .feeds import Feed, content_key, task_name
from .ledger import NO_HINT, Ledger, Task, TaskStatus
from .lifecycle import Attempt, Lifecycle
from .stages import Curriculum, Row, describe_stage

# For each group of a batch, how many rows the cursor may pass over. The short scan is for when passing over a row means
# reading it, when there is nothing to look for, and when reviews fail: where each row is a task, the last few to be
# mastered can fill every batch, so that the model overfits them and loses the rest.
LONG_SCAN, SHORT_SCAN = 64, 4
REVIEWS_TO_END_FORGETTING = 64  # passed in a row
# One in so many groups of a shared task in its stages is the real task, which shows when it has outgrown them.
REAL_EVERY = 8


@dataclass(frozen=True)
class Draw:
    """The prompt of one group."""

    row: Row
    kind: str = "fresh"  # or "stage", "review" or "retry"
    key: int = 0  # of its task
    name: str = ""
    stage: int = 0
    hint: int = NO_HINT
    hints: int = 0  # how many the row has at this stage
    has_stages: bool = False  # its task
    about_stage: str = ""
    is_scored_in_part: bool = False  # A stage with the whole task's prompt, so only its scoring can be easier.


class UniformScheduler:
    """Takes rows as they come. With refills this is DAPO's dynamic sampling (arXiv 2503.14476, section 3.2)."""

    ledger = None

    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def begin_batch(self, step: int, tools: Sequence[str], real_only: bool = False) -> None:
        self.feed.forget()

    def draw(self, count: int, multiple_of: int, refill: bool) -> list[Draw]:
        return [Draw(self.feed.row(self.feed.advance())) for _ in range(count)]

    def observe(self, draws: Sequence[Draw], rollouts: Rollouts, taught: Collection[int] = ()) -> np.ndarray:
        return rollouts.routes

    def report(self) -> tuple[None, dict[str, float]]:
        return None, {}

    def state_dict(self) -> dict[str, Any]:
        return {"feed": self.feed.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.feed.load_state_dict(state["feed"], ())


@dataclass
class _SchedulerState:
    """The names of the fields are stored."""

    # Groups that may still be drawn. Fractions carry over, so a tenth of a batch of eight is four groups in five steps.
    review_balance: float = 0.0
    practice_balance: float = 0.0
    reviews_to_pass: int = 0  # before the model no longer counts as forgetting
    batches_without_gain: int = 0
    has_succeeded: bool = False  # in any group of the run
    futile_steps: int | None = 0  # in which stages or hints were tried; `None` once one has given anything
    tools: list[str] | None = None


class LedgerScheduler:
    """Spends rollouts on what can be learned now, and keeps the rest in view with reviews and retries."""

    def __init__(self, feed: Feed, curriculum: Curriculum, settings: RunSettings, groups_per_batch: int) -> None:
        self.feed = feed
        self.ledger = Ledger(settings.ledger_capacity)
        self._curriculum = curriculum
        self._settings = settings
        self._groups_per_batch = groups_per_batch
        self._lifecycle = Lifecycle(settings)
        self._state = _SchedulerState()
        # By status, the step at which each waiting task is due, by its key and in order of arrival.
        self._queues: dict[int, dict[int, int]] = {
            TaskStatus.MASTERED: {},
            TaskStatus.BLOCKED: {},
            TaskStatus.STAGED: {},
        }
        # Of this batch:
        self._real_only = False
        self._step = 0
        self._scanned = 0
        self._has_tried_stages = False
        self._skipped_rows: dict[int, deque[int]] = defaultdict(deque)  # their positions, by status
        # Since the last report:
        self._left_out = 0
        self._passed_over: Counter[str] = Counter()
        self._newly_blocked: list[str] = []

    def begin_batch(self, step: int, tools: Sequence[str], real_only: bool = False) -> None:
        """Renew the allowances. If the names of the `tools` have changed, every blocked task gets another chance.

        With `real_only`, this batch has no stages or hints.
        """
        self._real_only = real_only
        self._step = step
        self._scanned = 0
        self._has_tried_stages = False
        self._skipped_rows.clear()
        self.feed.forget(self._waiting_positions)
        state = self._state
        state.batches_without_gain += 1
        state.review_balance = state.review_balance % 1 + self._settings.replay_fraction * self._groups_per_batch
        state.practice_balance = state.practice_balance % 1 + self._settings.stage_fraction * self._groups_per_batch
        if state.tools is not None and sorted(tools) != state.tools:
            for task in self.ledger.tasks(TaskStatus.BLOCKED):
                self._lifecycle.unblock(task)
                self._store_and_queue(task)
                self._enqueue(TaskStatus.STAGED, task.key, due=0)
        state.tools = sorted(tools)

    def draw(self, count: int, multiple_of: int, refill: bool) -> list[Draw]:
        """Return `count` prompts, or else fewer that are a multiple of `multiple_of`. Only a refill may get none."""
        draws = [] if refill else self._from_queues(count)
        draws += self._from_dataset(count - len(draws))
        # Room that no other row can use goes to stages and then reviews, as a group or two make a noisy update.
        draws += self._from_skipped_rows(TaskStatus.STAGED, count - len(draws))
        if self._settings.replay_fraction and not refill:
            draws += self._from_skipped_rows(TaskStatus.MASTERED, count - len(draws))
        # The batch shrinks to what the ranks can share, and any row fills that up.
        wanted = len(draws) if refill else max(len(draws), 1)
        size = min(count, rounded_up(wanted, multiple_of))
        while len(draws) < size:
            draws.append(self._draw_task(self._task_at(self.feed.advance()), staged=False))
        return draws

    def observe(self, draws: Sequence[Draw], rollouts: Rollouts, taught: Collection[int] = ()) -> np.ndarray:
        """Learn from the round that was last drawn. Return its routes, with "blocked" for the tasks that are.

        `taught` has the keys of the tasks that are being taught to some effect, and so are not given up.
        """
        state = self._state
        routes = rollouts.routes.copy()
        count, reward, std = moments(rollouts.total)
        judged, success, _ = moments(successes(rollouts.score, self._settings))
        state.has_succeeded |= bool((success > 0).any())
        if ((routes == "train") & (success > 0)).any():
            state.batches_without_gain = 0
        for group, draw in enumerate(draws):
            task = self.ledger.get(draw.key)
            if task is None:  # Its entry was reused within this very batch.
                continue
            is_failure = routes[group] == "train" and judged[group] and not success[group]
            if is_failure and self._can_wait_for_success(task, draw) and self._only_teaches_giving_up(rollouts, group):
                routes[group] = "unsolved"
            # Where the success reward does not apply, a group may train, but says nothing of its task.
            route = routes[group] if judged[group] else "unscored"
            attempt = Attempt(
                route,
                success[group],
                reward[group],
                reward_error=std[group] / math.sqrt(max(count[group], 1)),
                stage=draw.stage,
                hint=draw.hint,
                hints=draw.hints,
                real=draw.kind != "stage",
                step=self._step,
                is_being_taught=draw.key in taught,
                is_last_signal=route == "train" and self._lacks_gain,
            )
            if draw.kind == "review" and route != "unscored":
                passed = route == "mastered"
                state.reviews_to_pass = max(state.reviews_to_pass - 1, 0) if passed else REVIEWS_TO_END_FORGETTING
            was_blocked = task.status == TaskStatus.BLOCKED
            if self._lifecycle.observe(task, attempt) == "blocked":
                routes[group] = "blocked"
                if not was_blocked:
                    self._newly_blocked.append(task.label)
            elif was_blocked and task.label in self._newly_blocked:
                self._newly_blocked.remove(task.label)
            self._store_and_queue(task)
        is_stage = np.array([draw.kind == "stage" for draw in draws]) & (judged > 0)
        if is_stage.any():
            self._note_stages_tried(has_helped=bool(((success > 0) | (routes == "train"))[is_stage].any()))
        return routes

    def report(self) -> tuple[RoutingEvidence, dict[str, float]]:
        """Return what it has done since the last report: evidence for the checks, and metrics."""
        counts = self.ledger.counts()
        evidence = RoutingEvidence(
            dict(self._passed_over), self._newly_blocked, counts["blocked"], self._left_out, self._lifecycle.given_up
        )
        self._lifecycle.given_up = []
        self._passed_over = Counter()
        self._newly_blocked = []
        self._left_out = 0
        return evidence, {f"tasks/{status}": count for status, count in counts.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "feed": self.feed.state_dict(),
            "ledger": self.ledger.state_dict(),
            "queues": {TaskStatus(status).name.lower(): list(queue.items()) for status, queue in self._queues.items()},
            **asdict(self._state),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "ledger" in state:  # The run that was saved may have kept none.
            self.ledger.load_state_dict(state["ledger"])
            for name, entries in state["queues"].items():
                self._queues[TaskStatus[name.upper()]] = dict(entries[-self._settings.replay_capacity :])
            stored = {item.name: state[item.name] for item in fields(_SchedulerState) if item.name in state}
            self._state = _SchedulerState(**stored)
        named = self.ledger.tasks() if self._settings.task_column else []
        self.feed.load_state_dict(state["feed"], self._waiting_positions() | {task.position for task in named})
        for task in named:  # A checkpoint holds no names, so they are read from the dataset again.
            if self._has_its_row(task):
                task.name = self._name_at(task.position)
                self.ledger.put(task)

    @property
    def _lacks_gain(self) -> bool:
        """No group has lately had both signal and a success, so there is no better work than what never succeeds."""
        return self._state.batches_without_gain >= self._settings.blocked_after

    @property
    def _skips_stages(self) -> bool:
        """No row's stage or hint has ever given anything, so they are tried only now and then."""
        return (self._state.futile_steps or 0) >= self._settings.blocked_after and self._step % REAL_EVERY != 0

    def _note_stages_tried(self, has_helped: bool) -> None:
        """Where each row is a task, new rows would else keep trying what has failed on all the others."""
        state = self._state
        if has_helped or self._settings.task_column is not None:
            state.futile_steps = None
        if state.futile_steps is None or self._has_tried_stages:
            return
        self._has_tried_stages = True
        state.futile_steps += 1
        if state.futile_steps == self._settings.blocked_after:
            self._lifecycle.given_up.append(GivenUp(None, state.futile_steps))

    def _can_wait_for_success(self, task: Task, draw: Draw) -> bool:
        """Whether stages can lead the task to one. A run that fails even first stages has only failures to rank."""
        return task.stages > 1 and not task.stages_spent and (self._state.has_succeeded or draw.stage > 0)

    def _only_teaches_giving_up(self, rollouts: Rollouts, group: int) -> bool:
        """Whether the group's failures earn one of just two rewards, as where giving up pays a little.

        Scaled by the group's spread, that little gets the advantage of a success. A real model then gives up every
        task within a few updates, and never tries the right step again. Partial credit has more levels, and trains.
        """
        rewards = np.sort(rollouts.total[group][np.isfinite(rollouts.total[group])])
        margin = self._settings.min_group_std
        is_between = (rewards > rewards[0] + margin) & (rewards < rewards[-1] - margin)
        return not (is_between.any() or rollouts.steps_vary[group])

    def _from_queues(self, most: int) -> list[Draw]:
        """Draw what is due: reviews up to their share, one retry of a blocked task, and stages up to their share."""
        state = self._state
        draws = self._from_queue(TaskStatus.MASTERED, min(int(state.review_balance), most))
        state.review_balance -= len(draws)
        draws += self._from_queue(TaskStatus.BLOCKED, min(1, most - len(draws)), early=self._lacks_gain)
        if self._skips_stages:
            return draws
        stages = self._from_queue(TaskStatus.STAGED, min(int(state.practice_balance), most - len(draws)))
        state.practice_balance -= len(stages)
        return draws + stages

    def _from_queue(self, status: TaskStatus, most: int, early: bool = False) -> list[Draw]:
        """Draw the tasks of one queue that are longest overdue. With `early`, also those that are not yet due."""
        queue = self._queues[status]
        draws: list[Draw] = []
        for key in sorted(queue, key=queue.__getitem__):
            if len(draws) >= most or (queue[key] > self._step and not early):
                break
            del queue[key]
            task = self.ledger.get(key)
            if task is not None and self._has_its_row(task):
                draws.append(self._draw_task(task, staged=True, from_queue=True))
        return draws

    def _from_dataset(self, most: int) -> list[Draw]:
        """Draw the next rows that are worth a group, and pass over the others."""
        is_forgetting = self._settings.task_column is None and self._state.reviews_to_pass > 0
        has_rows_to_find = self.ledger.has_any(TaskStatus.LEARNING, TaskStatus.RESTING)  # The others wait in queues.
        is_short = is_forgetting or self.feed.reads_to_pass_over or not has_rows_to_find
        may_pass_over = (SHORT_SCAN - 1 if is_short else LONG_SCAN) * self._groups_per_batch
        draws: list[Draw] = []
        while len(draws) < most and self._scanned < may_pass_over:
            task = self._task_at(self.feed.advance())
            is_resting = task.status == TaskStatus.RESTING and task.rest > 0
            is_settled = is_resting or task.status in (TaskStatus.MASTERED, TaskStatus.BLOCKED)
            # While there are rows that were never seen, stages get no more than their share of the batch.
            wants_stage = not task.on_real_task and not self._skips_stages
            is_capped = wants_stage and self.feed.has_unseen_rows and self._state.practice_balance < 1
            if is_settled or (is_capped and self._settings.stage_fraction):
                self._pass_over(task)
                continue
            staged = wants_stage and not is_capped and not self._is_real_turn(task)
            if staged:
                self._state.practice_balance -= 1
                self._passed_over["unsolved"] += 1
            draws.append(self._draw_task(task, staged))
        return draws

    def _from_skipped_rows(self, status: TaskStatus, most: int) -> list[Draw]:
        """Draw, after all, rows that were passed over for this batch."""
        draws: list[Draw] = []
        while self._skipped_rows[status] and len(draws) < most:
            task = self._task_at(self._skipped_rows[status].popleft())
            if task.status == status:
                self._left_out -= 1
                draws.append(self._draw_task(task, staged=not self._is_real_turn(task)))
        return draws

    def _pass_over(self, task: Task) -> None:
        self._scanned += 1
        self._left_out += 1
        task.skipped += 1
        task.skipped_while |= 1 << task.status
        task.rest = max(task.rest - 1, 0)
        self.ledger.put(task)
        self._passed_over["mastered" if task.status == TaskStatus.MASTERED else "unsolved"] += 1
        if task.status in self._queues:
            self._skipped_rows[task.status].append(task.position)
            if task.key not in self._queues[task.status]:
                self._store_and_queue(task)

    def _is_real_turn(self, task: Task) -> bool:
        return self._settings.task_column is not None and content_key([task.position, self._step]) % REAL_EVERY == 0

    def _draw_task(self, task: Task, staged: bool, from_queue: bool = False) -> Draw:
        """Draw the task's latest row: if `staged` at the task's stage and hint, and else as it is."""
        staged = staged and not self._real_only
        stages = self._curriculum.stages(self.feed.row(task.position), task.position)
        real_row = stages[-1]
        if not task.name:  # After a resume on other rows, it may not be known until now.
            task.name = self._name_at(task.position)
        if len(stages) > task.stages:  # Rows of one task may differ in how many stages they have.
            if task.stage == task.stages - 1:
                task.stage = len(stages) - 1
            task.stages = len(stages)
        self.ledger.put(task)

        stage = task.stage if staged else task.stages - 1
        hint = task.hint if staged else NO_HINT
        row = stages[min(stage, len(stages) - 1)]
        hints = self._curriculum.hints(row)
        if hints and hint != NO_HINT:
            row = hints[min(hint, len(hints) - 1)]
        if row is not real_row:
            kind = "stage"
        elif task.status == TaskStatus.MASTERED:
            kind = "review"
        elif from_queue or task.status == TaskStatus.BLOCKED:
            kind = "retry"
        else:
            kind = "fresh"
        return Draw(
            row,
            kind,
            key=task.key,
            name=task.label,
            stage=stage,
            hint=hint,
            hints=len(hints),
            has_stages=task.stages > 1,
            about_stage=describe_stage(row, stages, stage, hint != NO_HINT) if kind == "stage" else "",
            is_scored_in_part=kind == "stage" and row.get("prompt") == real_row.get("prompt"),
        )

    def _task_at(self, position: int) -> Task:
        """Return the row's task, a new one if need be, with this row as its latest."""
        key = self.feed.task_key(position, self._settings.task_column)
        task = self.ledger.get(key)
        if task is None:
            return Task(key, self._name_at(position), first_row=position, position=position)
        task.position = position
        return task

    def _name_at(self, position: int) -> str:
        return task_name(self.feed, position, self._settings.task_column)

    def _has_its_row(self, task: Task) -> bool:
        """Return whether the task's latest row can still be read. A run may be resumed on other rows."""
        if not self.feed.has(task.position):
            return False
        return self.feed.task_key(task.position, self._settings.task_column) == task.key

    def _store_and_queue(self, task: Task) -> None:
        self.ledger.put(task)
        for queue in self._queues.values():
            queue.pop(task.key, None)
        if task.status in self._queues:
            wait = 1 if task.status == TaskStatus.STAGED else task.interval
            self._enqueue(task.status, task.key, due=self._step + wait)

    def _enqueue(self, status: int, key: int, due: int) -> None:
        """The oldest task leaves a full queue. It comes back when the cursor meets one of its rows."""
        queue = self._queues[status]
        queue.pop(key, None)
        queue[key] = due
        if len(queue) > self._settings.replay_capacity:
            del queue[next(iter(queue))]

    def _waiting_positions(self) -> set[int]:
        tasks = (self.ledger.get(key) for queue in self._queues.values() for key in queue)
        return {task.position for task in tasks if task is not None}


Scheduler = UniformScheduler | LedgerScheduler
