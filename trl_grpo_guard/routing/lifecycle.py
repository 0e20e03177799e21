"""How one group changes its task: learning, stages, hints, rests, mastery and blocking."""

import math
from dataclasses import dataclass

from ..settings import RunSettings
from .ledger import NO_HINT, Status, Task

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
# The KL term takes tens of steps to free a stuck stage, and stops working on a task as soon as that is blocked.
PATIENCE_WITH_KL = 4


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
    real: bool
    step: int
    is_last_signal: bool = False  # Its rewards vary, and no task that succeeds has lately had any that do.


class Lifecycle:
    def __init__(self, settings: RunSettings, has_kl: bool = False) -> None:
        self.settings, self._has_kl = settings, has_kl
        self.pooled = settings.task_column is not None
        self._half = max(settings.blocked_after // 2, 1)

    def observe(self, task: Task, attempt: Attempt) -> str:
        """Update `task`, and return the group's route."""
        task.groups += 1
        task.staged_steps += task.status == Status.STAGED and task.last_step != attempt.step
        task.last_step = attempt.step
        if attempt.route == "unscored":
            return attempt.route
        if not task.succeeded and attempt.real and attempt.success > 0:
            task.succeeded, task.solved_at = True, attempt.step
        task.groups_unsolved += not task.succeeded
        if attempt.real:
            task.rate_groups += 1
            window = POOLED_GROUPS if self.pooled else ROW_GROUPS
            task.rate += (attempt.success - task.rate) / min(task.rate_groups, window)
        if task.status == Status.BLOCKED:
            noise = max(SURE_RISE * attempt.reward_error * math.sqrt(2), self.settings.min_group_std / 2)
            if not (attempt.success or attempt.is_last_signal or attempt.reward - task.early_reward > noise):
                if task.tried_at != attempt.step:
                    task.interval, task.tried_at = min(2 * task.interval, LONGEST_RETRY), attempt.step
                return "blocked"
            self.unblock(task)

        if attempt.real and (task.status != Status.STAGED or self._outgrew_stages(task, attempt)):
            self._follow_real_task(task, attempt)
        elif _is_current(task, attempt) and task.status == Status.STAGED:
            self._follow_stage(task, attempt)
        if _is_current(task, attempt) and attempt.success:
            _forget_failures(task)
        elif _is_current(task, attempt):
            self._follow_failures(task, attempt)
        return "blocked" if task.status == Status.BLOCKED else attempt.route

    def unblock(self, task: Task) -> None:
        _move(task, task.stage)
        task.status = Status.LEARNING if task.stages == 1 else Status.STAGED
        task.interval = 0

    def _outgrew_stages(self, task: Task, attempt: Attempt) -> bool:
        return attempt.success > 0 and (task.on_real_task or not self.pooled or task.rate >= UNSOLVED_RATE)

    def _follow_real_task(self, task: Task, attempt: Attempt) -> None:
        was = task.status
        if not task.on_real_task:
            _move(task, task.stages - 1)
        reliable = task.rate >= MASTERED_RATE and (not self.pooled or task.rate_groups >= POOLED_GROUPS)
        hopeless = not self.pooled or (task.rate_groups >= 2 and task.rate < UNSOLVED_RATE)
        if attempt.route == "mastered" and (reliable or was == Status.MASTERED):
            # One group says little of a task of many rows, so the wait for its review never grows.
            grows = was == Status.MASTERED and not self.pooled
            task.status = Status.MASTERED
            task.interval = min(2 * task.interval, LONGEST_REVIEW) if grows else FIRST_REVIEW
        elif was == Status.MASTERED:
            # A failed review. What the task achieved before no longer counts toward mastery.
            task.status, task.rate, task.rate_groups, task.interval = Status.LEARNING, attempt.success, 1, 0
        elif attempt.route != "unsolved" or not hopeless:
            task.status, task.interval, task.rest = Status.LEARNING, 0, 0
        elif task.stages > 1:
            _enter_stages(task)
        else:
            _rest(task)

    def _follow_stage(self, task: Task, attempt: Attempt) -> None:
        task.stage_groups += 1
        task.stage_rate += (attempt.success - task.stage_rate) / min(task.stage_groups, 3)
        if (task.stage_groups >= 2 and task.stage_rate >= PASS_RATE) or (attempt.success == 1 and not self.pooled):
            if task.hint == NO_HINT:
                _move(task, task.stage + 1)
            else:
                _move(task, task.stage, task.hint + 1 if task.hint + 1 < attempt.hints else NO_HINT)
                task.hints_spent = True

    def _follow_failures(self, task: Task, attempt: Attempt) -> None:
        """Half the tries go by before help is given, and all of them before the task is given up."""
        is_new_try = task.tried_at != attempt.step
        task.dry_tries, task.tried_at = task.dry_tries + is_new_try, attempt.step
        if task.dry_tries <= self._half:
            task.early_groups += 1
            task.early_reward += (attempt.reward - task.early_reward) / task.early_groups
        else:
            task.late_groups += 1
            task.late_reward += (attempt.reward - task.late_reward) / task.late_groups
        if not is_new_try:
            return
        patience = PATIENCE_WITH_KL if self._has_kl and task.status == Status.STAGED else 1
        looks, since_look = divmod(task.dry_tries - patience * self.settings.blocked_after, self._half)
        if task.dry_tries == self._half and task.status != Status.STAGED and task.stages > 1:
            _enter_stages(task)
        elif task.dry_tries == self._half and attempt.hints and task.hint == NO_HINT and not task.hints_spent:
            _move(task, task.stage, hint=0)
            task.status, task.hints_spent = Status.STAGED, True
        elif looks >= 0 and not since_look:
            is_alive = self._has_risen(task, attempt, looks) or (attempt.is_last_signal and not task.succeeded)
            task.late_groups = 0
            if not is_alive and not task.succeeded:
                task.status, task.interval = Status.BLOCKED, FIRST_RETRY
            elif not is_alive and task.status == Status.STAGED:
                _move(task, task.stages - 1)
                _rest(task)

    def _has_risen(self, task: Task, attempt: Attempt, looks: int) -> bool:
        """Since the first tries. Any rise will do at the first look, and each later look asks for a surer one."""
        if not (task.early_groups and task.late_groups):
            return False
        error = attempt.reward_error * math.sqrt(1 / task.early_groups + 1 / task.late_groups)
        least = 1e-4 * abs(task.early_reward) if attempt.route == "train" else self.settings.min_group_std / 2
        return task.late_reward - task.early_reward > max(min(looks, SURE_RISE) * error, least)


def _is_current(task: Task, attempt: Attempt) -> bool:
    return (attempt.stage, attempt.hint) == (task.stage, task.hint)


def _enter_stages(task: Task) -> None:
    _move(task, 0)
    task.status = Status.STAGED


def _rest(task: Task) -> None:
    task.interval = min(2 * task.interval, LONGEST_REST) if task.status == Status.RESTING else 1
    task.status, task.rest = Status.RESTING, task.interval


def _move(task: Task, stage: int, hint: int = NO_HINT) -> None:
    task.stage, task.hint, task.stage_rate, task.stage_groups, task.hints_spent = stage, hint, 0.0, 0, False
    _forget_failures(task)


def _forget_failures(task: Task) -> None:
    task.dry_tries = task.early_groups = task.late_groups = 0
