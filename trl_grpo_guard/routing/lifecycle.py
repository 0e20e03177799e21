"""How one group changes its task: stages, hints, rests, mastery and blocking.

With `task_column`, the rows that share a value there are one task, and are said to be pooled.
"""

import math
from dataclasses import dataclass

from ..monitor.records import GivenUp
from ..settings import RunSettings
from .ledger import NO_HINT, Task, TaskStatus

POOLED_GROUPS = 8  # A task of many rows is judged over this many recent groups.
ROW_GROUPS = 4  # One lucky group does not master a row that has failed lately.
MASTERED_RATE = 0.95
UNSOLVED_RATE = 0.1
# Over two groups or more, to unlock the next stage. Every update spent on polishing a stage also makes the policy surer
# of the steps beyond it, right or wrong.
PASS_RATE = 0.5
LONGEST_REST = 8  # visits
FIRST_REVIEW, LONGEST_REVIEW = 4, 512  # steps
FIRST_RETRY, LONGEST_RETRY = 50, 800  # steps
SURE_RISE = 3  # standard errors
STUCK_AFTER = 2  # tries of a stage with neither a success nor a signal, before it gets a hint
# A step that the policy takes once in a hundred tries needs tens of groups to be found. A stage gets that long only
# where an earlier one was passed, which shows that the stages work.
PATIENCE_AFTER_A_PASS = 4


@dataclass(frozen=True)
class Attempt:
    """One scored group of a task."""

    route: str  # by its own rewards
    success: float  # share of its scored rollouts
    reward: float
    reward_error: float  # standard error of that mean
    stage: int
    hint: int
    hints: int  # how many hints this row has at this stage
    real: bool  # on the real task, with no hint
    step: int
    is_last_signal: bool = False  # Its rewards vary, and no task that succeeds has lately had any that do.
    is_being_taught: bool = False


class Lifecycle:
    """The rules by which a task moves from one status, stage or hint to the next."""

    def __init__(self, settings: RunSettings) -> None:
        self.given_up: list[GivenUp] = []  # until the caller takes them
        self._settings = settings
        self._pooled = settings.task_column is not None
        self._half = max(settings.blocked_after // 2, 1)  # of the tries that a task gets

    def observe(self, task: Task, attempt: Attempt) -> str:
        """Update `task`, and return the group's route."""
        task.groups += 1
        if task.status == TaskStatus.STAGED and task.last_step != attempt.step:
            task.staged_steps += 1
        task.last_step = attempt.step
        if attempt.route == "unscored":
            return attempt.route
        self._count_successes(task, attempt)

        if task.status == TaskStatus.BLOCKED:
            if not self._shows_progress(task, attempt):
                if task.tried_at != attempt.step:
                    task.interval = min(2 * task.interval, LONGEST_RETRY)
                    task.tried_at = attempt.step
                return "blocked"
            self.unblock(task)

        if attempt.real and (task.status != TaskStatus.STAGED or self._outgrew_stages(task, attempt)):
            self._follow_real_task(task, attempt)
        elif _is_current(task, attempt) and task.status == TaskStatus.STAGED:
            self._follow_stage(task, attempt)
        if _is_current(task, attempt):  # unless the task has just moved on
            if attempt.success:
                _forget_failures(task)
            else:
                self._follow_failures(task, attempt)
        return "blocked" if task.status == TaskStatus.BLOCKED else attempt.route

    def unblock(self, task: Task) -> None:
        _move(task, task.stage)
        task.status = TaskStatus.LEARNING if task.stages == 1 else TaskStatus.STAGED
        task.interval = 0

    def _count_successes(self, task: Task, attempt: Attempt) -> None:
        if attempt.real:
            if attempt.success > 0 and not task.succeeded:
                task.succeeded = True
                task.solved_at = attempt.step
            task.rate_groups += 1
            window = POOLED_GROUPS if self._pooled else ROW_GROUPS
            task.rate += (attempt.success - task.rate) / min(task.rate_groups, window)
        if not task.succeeded:
            task.groups_unsolved += 1

    def _shows_progress(self, task: Task, attempt: Attempt) -> bool:
        """Return whether the retry of a blocked task went well enough to unblock it."""
        noise = max(SURE_RISE * attempt.reward_error * math.sqrt(2), self._settings.min_group_std / 2)
        return attempt.success > 0 or attempt.is_last_signal or attempt.reward - task.early_reward > noise

    def _outgrew_stages(self, task: Task, attempt: Attempt) -> bool:
        return attempt.success > 0 and (task.on_real_task or not self._pooled or task.rate >= UNSOLVED_RATE)

    def _follow_real_task(self, task: Task, attempt: Attempt) -> None:
        if not task.on_real_task:
            _move(task, task.stages - 1)
        is_review = task.status == TaskStatus.MASTERED
        is_reliable = task.rate >= MASTERED_RATE and (not self._pooled or task.rate_groups >= POOLED_GROUPS)
        is_hopeless = not self._pooled or (task.rate_groups >= 2 and task.rate < UNSOLVED_RATE)
        if attempt.route == "mastered" and (is_reliable or is_review):
            task.status = TaskStatus.MASTERED
            # One group says little of a task of many rows, so the wait for its review never grows.
            task.interval = min(2 * task.interval, LONGEST_REVIEW) if is_review and not self._pooled else FIRST_REVIEW
        elif is_review:  # It failed, and what the task achieved before no longer counts toward mastery.
            task.status = TaskStatus.LEARNING
            task.rate = attempt.success
            task.rate_groups = 1
            task.interval = 0
        elif attempt.route != "unsolved" or not is_hopeless:
            task.status = TaskStatus.LEARNING
            task.interval = task.rest = 0
        elif not _start_help(task, attempt):
            _rest(task)

    def _follow_stage(self, task: Task, attempt: Attempt) -> None:
        """Once the stage is passed, go on to a shorter hint, to none, or to the next stage."""
        task.stage_groups += 1
        task.stage_rate += (attempt.success - task.stage_rate) / min(task.stage_groups, 3)
        passes_on_average = task.stage_groups >= 2 and task.stage_rate >= PASS_RATE
        if not (passes_on_average or attempt.success == 1):
            return
        if task.hint == NO_HINT:
            _move(task, task.stage + 1)
        else:
            _move(task, task.stage, task.hint + 1 if task.hint + 1 < attempt.hints else NO_HINT)
            task.hints_spent = True

    def _follow_failures(self, task: Task, attempt: Attempt) -> None:
        """Give help once the task is seen to be stuck, and give up a hint, a stage or the task that stays so."""
        is_new_try = task.tried_at != attempt.step
        if is_new_try:
            task.dry_tries += 1
            task.tried_at = attempt.step
        if task.dry_tries <= self._half:
            task.early_groups += 1
            task.early_reward += (attempt.reward - task.early_reward) / task.early_groups
        else:
            task.late_groups += 1
            task.late_reward += (attempt.reward - task.late_reward) / task.late_groups
        if not is_new_try:
            return

        # Rewards that vary may yet lead to a success, and a task that is not in its stages has other rows that do.
        is_stuck = task.status == TaskStatus.STAGED and attempt.route == "unsolved" and task.dry_tries >= STUCK_AFTER
        if (is_stuck or task.dry_tries == self._half) and _start_help(task, attempt):
            return
        if task.hint != NO_HINT and is_stuck and task.dry_tries >= self._half:
            self._give_up(task)
            return

        # Once its tries are used up the task is judged, and again after each further half of them.
        patience = PATIENCE_AFTER_A_PASS if task.status == TaskStatus.STAGED and task.stage > 0 else 1
        looks, since_look = divmod(task.dry_tries - patience * self._settings.blocked_after, self._half)
        if looks < 0 or since_look:
            return
        is_worth_trying = self._has_risen(task, attempt, looks) or (attempt.is_last_signal and not task.succeeded)
        task.late_groups = 0
        if is_worth_trying or attempt.is_being_taught:
            return
        if not task.succeeded:
            task.status = TaskStatus.BLOCKED
            task.interval = FIRST_RETRY
        elif task.status == TaskStatus.STAGED:
            self._give_up(task)

    def _give_up(self, task: Task) -> None:
        """Go on without the hint, or else without the stages."""
        if not task.on_real_task:
            self.given_up.append(GivenUp(task.label, task.dry_tries))
        if task.hint != NO_HINT:
            _move(task, task.stage)
            task.hints_spent = True
            if task.stages > 1 and not task.stages_spent:  # The bare stage gets its own tries.
                return
        else:
            task.stages_spent |= task.stage == 0
            _move(task, task.stages - 1)
        _rest(task)

    def _has_risen(self, task: Task, attempt: Attempt, looks: int) -> bool:
        """Return whether the reward rose since the first tries. Each further look asks for a surer rise."""
        if not (task.early_groups and task.late_groups):
            return False
        error = attempt.reward_error * math.sqrt(1 / task.early_groups + 1 / task.late_groups)
        least = 1e-4 * abs(task.early_reward) if attempt.route == "train" else self._settings.min_group_std / 2
        return task.late_reward - task.early_reward > max(min(looks, SURE_RISE) * error, least)


def _is_current(task: Task, attempt: Attempt) -> bool:
    """Return whether the group was drawn at the stage and hint that its task is at now."""
    return (attempt.stage, attempt.hint) == (task.stage, task.hint)


def _start_help(task: Task, attempt: Attempt) -> bool:
    """Move the task to its first stage, or else to its longest hint. Return whether it had either left."""
    if task.status != TaskStatus.STAGED and task.stages > 1 and not task.stages_spent:
        _move(task, 0)
    elif attempt.hints and task.hint == NO_HINT and not task.hints_spent:
        _move(task, task.stage, hint=0)
        task.hints_spent = True
    else:
        return False
    task.status = TaskStatus.STAGED
    return True


def _rest(task: Task) -> None:
    task.interval = min(2 * task.interval, LONGEST_REST) if task.status == TaskStatus.RESTING else 1
    task.status = TaskStatus.RESTING
    task.rest = task.interval


def _move(task: Task, stage: int, hint: int = NO_HINT) -> None:
    task.stage = stage
    task.hint = hint
    task.hints_spent = False
    task.stage_rate = 0.0
    task.stage_groups = 0
    _forget_failures(task)


def _forget_failures(task: Task) -> None:
    task.dry_tries = task.early_groups = task.late_groups = 0
