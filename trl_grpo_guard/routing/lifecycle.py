"""How one group changes its task: learning, stages, hints, rests, mastery and blocking."""

from dataclasses import dataclass

from ..core.settings import RunSettings
from .ledger import NO_HINT, Status, Task

POOLED_GROUPS = 8  # A task of many rows is judged over this many recent groups.
ROW_GROUPS = 4  # One lucky group does not master a row that has failed lately.
MASTERED_RATE = 0.95
UNSOLVED_RATE = 0.1
PASS_RATE = 0.75  # over two groups or more, to unlock the next stage
LEAVE_STAGES_RATE = 0.25
REGRESSION_MISSES = 3
LONGEST_REST = 8  # visits
FIRST_REVIEW, LONGEST_REVIEW = 4, 512  # steps
FIRST_RETRY, LONGEST_RETRY = 50, 800  # steps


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


class Lifecycle:
    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings
        self.pooled = settings.task_column is not None

    def observe(self, task: Task, attempt: Attempt) -> str:
        """Update `task`, and return the group's route."""
        first_this_step = task.last_step != attempt.step
        task.groups += 1
        task.last_step = attempt.step
        if attempt.route == "unscored":
            return attempt.route
        if attempt.real:
            task.succeeded |= attempt.success > 0
            task.rate_groups += 1
            task.rate += (attempt.success - task.rate) / min(
                task.rate_groups, POOLED_GROUPS if self.pooled else ROW_GROUPS
            )
        if task.status == Status.BLOCKED:
            if not attempt.success and not self._rose(task.late_reward, attempt.reward, attempt):
                task.interval = min(2 * task.interval, LONGEST_RETRY)
                return "blocked"
            self.unblock(task)

        on_current_stage = (attempt.stage, attempt.hint) == (task.stage, task.hint)
        if attempt.real and (task.status != Status.STAGED or self._outgrew_stages(task, attempt)):
            self._follow_real_task(task, attempt)
        elif on_current_stage and task.status == Status.STAGED:
            self._follow_stage(task, attempt)
        still_there = (attempt.stage, attempt.hint) == (task.stage, task.hint)
        if still_there and attempt.success:
            task.dry_tries = 0
        elif still_there and first_this_step:
            self._count_dry_try(task, attempt)
        return "blocked" if task.status == Status.BLOCKED else attempt.route

    def unblock(self, task: Task) -> None:
        self._move(task, task.stage)
        task.status = Status.LEARNING if task.stages == 1 else Status.STAGED
        task.interval = 0

    def _outgrew_stages(self, task: Task, attempt: Attempt) -> bool:
        return attempt.success > 0 and (task.on_real_task or not self.pooled or task.rate >= LEAVE_STAGES_RATE)

    def _follow_real_task(self, task: Task, attempt: Attempt) -> None:
        was = task.status
        if not task.on_real_task:
            self._move(task, task.stages - 1)
        reliable = task.rate >= MASTERED_RATE and (not self.pooled or task.rate_groups >= POOLED_GROUPS)
        hopeless = not self.pooled or (task.rate_groups >= 2 and task.rate < UNSOLVED_RATE)
        if attempt.route == "mastered" and (reliable or was == Status.MASTERED):
            task.status = Status.MASTERED
            task.interval = min(2 * task.interval, LONGEST_REVIEW) if was == Status.MASTERED else FIRST_REVIEW
        elif was == Status.MASTERED:
            # A failed review. What the task achieved before no longer counts toward mastery.
            task.status, task.rate, task.rate_groups, task.interval = Status.LEARNING, attempt.success, 1, 0
        elif attempt.route != "unsolved" or not hopeless:
            task.status, task.interval, task.rest = Status.LEARNING, 0, 0
        elif task.stages > 1:
            self._enter_stages(task)
        else:
            self._rest(task)

    def _follow_stage(self, task: Task, attempt: Attempt) -> None:
        task.stage_groups += 1
        task.stage_rate += (attempt.success - task.stage_rate) / min(task.stage_groups, 3)
        task.stage_won |= attempt.success > 0
        task.misses = 0 if attempt.success else task.misses + 1
        passed = task.stage_groups >= 2 and task.stage_rate >= PASS_RATE
        if passed or (attempt.success == 1 and not self.pooled):
            if task.hint == NO_HINT:
                self._move(task, task.stage + 1)
            else:
                self._move(task, task.stage, task.hint + 1 if task.hint + 1 < attempt.hints else NO_HINT)
                task.hints_spent = True
            task.climbed |= task.on_real_task
        elif task.stage_won and task.misses >= REGRESSION_MISSES and task.stage > 0 and task.hint == NO_HINT:
            self._move(task, task.stage - 1)

    def _count_dry_try(self, task: Task, attempt: Attempt) -> None:
        """Half the budget goes by before help is given, and all of it before the task is given up."""
        budget = self.settings.blocked_after
        half = max(budget // 2, 1)
        task.dry_tries += 1
        if task.dry_tries <= half:
            task.early_reward += (attempt.reward - task.early_reward) / task.dry_tries
            task.late_reward = task.early_reward
        else:
            task.late_reward += (attempt.reward - task.late_reward) / (task.dry_tries - half)

        if task.dry_tries == half and task.status != Status.STAGED and task.stages > 1:
            self._enter_stages(task)
        elif task.dry_tries == half and attempt.hints and task.hint == NO_HINT and not task.hints_spent:
            self._move(task, task.stage, hint=0)
            task.status, task.hints_spent = Status.STAGED, True
        elif task.dry_tries >= budget:
            task.dry_tries = 0
            if self._rose(task.early_reward, task.late_reward, attempt, tries=half):
                return
            if not task.succeeded:
                task.status, task.interval = Status.BLOCKED, FIRST_RETRY
            elif task.status == Status.STAGED:
                self._move(task, task.stages - 1)
                self._rest(task)

    def _rose(self, before: float, after: float, attempt: Attempt, tries: int = 1) -> bool:
        noise = 3 * attempt.reward_error * (2 / tries) ** 0.5
        return after - before > max(noise, self.settings.min_group_std / 2)

    def _enter_stages(self, task: Task) -> None:
        self._move(task, task.stages - 2 if task.climbed else 0)
        task.status = Status.STAGED

    def _rest(self, task: Task) -> None:
        task.interval = min(2 * task.interval, LONGEST_REST) if task.status == Status.RESTING else 1
        task.status, task.rest = Status.RESTING, task.interval

    @staticmethod
    def _move(task: Task, stage: int, hint: int = NO_HINT) -> None:
        task.stage, task.hint = stage, hint
        task.stage_rate, task.stage_groups, task.misses, task.dry_tries = 0.0, 0, 0, 0
        task.stage_won = task.hints_spent = False
