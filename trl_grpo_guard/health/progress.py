"""Is it learning? This looks at outcomes alone, so it catches a bad run whatever the cause."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ..core.checks import LooksBack, NotChecked, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import Course, StepRecord
from ..core.story import cause_of
from .changes import Change
from .curve import Curve
from .moves import History, describe_moves, note_moves
from .score import Score
from .trends import dataset_mean

_NAMES = {"training": "the reward", "evaluation": "the evaluation reward", "shadow": "the shadow score"}
_EVALUATION_GROUPS = 32  # Logs do not say how many there are.
# A stall is a rise ruled out down to this share of the reward's scale, after so many steps and groups.
_STALL_AT_THE_END, _STALL_ON_THE_WAY = (0.35, 50, 100), (0.15, 100, 400)
_LONGEST_WAIT = 300
_MOST_SETS = 8


@dataclass
class _Memory:
    history: History = field(default_factory=list)
    typical: dict[str, float] = field(default_factory=dict)  # for `dataset_mean`
    moves: dict[str, list[str]] = field(default_factory=dict)  # for each score that has fallen
    has_updated: bool = False
    is_stalled: bool = False
    said_plateau: bool = False
    tied: float | None = None  # lately


class Progress(LooksBack):
    link = "progress"
    periodic = True

    def __init__(self) -> None:
        self._scores = {"training": Score(), "evaluation": Score(lasting=0), "shadow": Score(Curve(True), lasting=0)}
        self._memory = _Memory()

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        self._take(record)
        scores = {name: score for name, score in self._scores.items() if score.curve.end}
        if record.final:
            for score in scores.values():
                score.settle()
        fallen = {name: fall for name, score in scores.items() if (fall := score.reading.fall)}
        if "hacking.shadow_gap" in record.open_codes:  # which says more
            fallen.pop("shadow", None)
        risen = {name: rise for name, score in scores.items() if (rise := score.reading.rise)}
        memory = self._memory
        memory.moves = {
            name: memory.moves[name] if name in memory.moves else describe_moves(memory.history, fall.since)
            for name, fall in fallen.items()
        }
        memory.is_stalled = not (fallen or risen or record.standing.solved) and (
            memory.is_stalled or self._stalls(record)
        )
        level_since = self._scores["training"].reading.level_since
        course: Course = "flat" if memory.is_stalled else "early" if not risen else "level" if level_since else "rising"
        record.standing.course = "fallen" if "training" in fallen else course
        record.standing.is_falling = self._scores["training"].is_falling

        yield Passed()
        if fallen:
            yield self._collapse(record, *next(iter(fallen.items())))
        elif memory.is_stalled:
            yield self._stall(record)
        elif level_since and "training" in risen and not (memory.said_plateau or record.standing.is_falling):
            memory.said_plateau = True
            yield _plateau(record, risen["training"], level_since)
        yield self._proof(record, scores, risen)

    def last_good_step(self) -> int | None:
        steps = [
            _last_good_step(name, change)
            for name, score in self._scores.items()
            if (change := score.reading.fall or score.reading.dip)
        ]
        return min(steps, default=None)

    def state_dict(self) -> dict[str, Any]:
        return {name: score.state_dict() for name, score in self._scores.items()} | {"memory": asdict(self._memory)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in (name for name in state if name != "memory"):
            self._scores.setdefault(name, Score(lasting=0)).load_state_dict(state[name])
        self._memory = _Memory(**state["memory"])

    def _take(self, record: StepRecord) -> None:
        logged, memory, reward = record.logged, self._memory, record.logged.reward
        if logged.steps:
            note_moves(memory.history, record.step, logged)
            skipped = record.update is not None and record.update.skipped
            memory.has_updated |= not skipped and logged.learning_rate != 0 and logged.grad_norm != 0
        if logged.tied is not None:
            memory.tied = logged.tied if memory.tied is None else 0.9 * memory.tied + 0.1 * logged.tied
        groups = record.groups
        if record.routing is not None and record.rollouts is not None:
            reward = dataset_mean(record.rollouts.total, record, memory.typical)
            groups -= int((record.rollouts.kinds == "predicted").sum())
            record.metrics |= {} if reward is None else {"reward/dataset": reward}
        self._add("training", record.step, reward, logged.reward_std, groups)
        spread = logged.eval_reward_std or self._scores["training"].reading.scale / 2
        if logged.eval_reward is not None:
            self._add(
                self._next_evaluation_set(record.step), record.step, logged.eval_reward, spread, _EVALUATION_GROUPS
            )
        if record.shadow is not None and (scores := record.shadow.scores[np.isfinite(record.shadow.scores)]).size:
            spread = max(float(scores.std()), self._scores["shadow"].reading.scale / 4)
            self._add("shadow", record.step, float(scores.mean()), spread, scores.size)

    def _next_evaluation_set(self, step: int) -> str:
        """TRL logs several sets under one key, so only their order within a step tells them apart."""
        for name in ("evaluation", *(f"evaluation set {number}" for number in range(2, _MOST_SETS + 1))):
            curve = self._scores.setdefault(name, Score(lasting=0)).curve
            if not curve.end or curve.steps[-1] < step:
                break
        return name

    def _add(self, name: str, step: int, value: float | None, spread: float | None, groups: float) -> None:
        score = self._scores[name]
        before = int(score.curve.steps[-1]) if score.curve.end else -1
        # Beyond this size, squares overflow.
        if value is not None and abs(value) < 1e100 and step > before:
            spread = spread if spread is not None and 0 <= spread < 1e100 else 0.0
            score.add(step, step - max(before, 0), value, spread, groups)

    def _stalls(self, record: StepRecord) -> bool:
        score = self._scores["training"]
        bound, curve = score.reading.largest_rise, score.curve
        if bound is None or curve.points < 8 or score.reading.recovered_at > record.step / 2:
            return False
        share, steps, groups = _STALL_AT_THE_END if record.final else _STALL_ON_THE_WAY
        if not record.final:  # A long run is expected to start slowly.
            rates = [row[1] or 0.0 for row in self._memory.history[-2:]]
            if rates[-1] > rates[0]:  # a warm-up
                return False
            planned = record.run.planned_steps or 2 * _LONGEST_WAIT
            steps = max(steps, min(planned // 2, _LONGEST_WAIT))
        has_enough = not bound or curve.points * curve.groups_per_point >= groups
        is_small = bound <= max(share * score.reading.scale, share / 7 * abs(curve.mean(0, curve.end)))
        return bool(score.steps >= steps and has_enough and is_small)

    def _proof(self, record: StepRecord, scores: dict[str, Score], risen: dict[str, Change]) -> Passed | NotChecked:
        if not scores:
            return NotChecked("no reward was logged")
        if not self._memory.has_updated:
            return NotChecked("no update was made")
        if (curve := self._scores["training"].curve).end:
            latest = int(curve.steps[-1])
            if record.step - latest > max(30, 3 * latest / curve.points):
                return NotChecked(f"no finite reward has been logged since step {latest}")
        for name, score in scores.items():
            if dip := score.reading.fall or (score.is_falling and score.reading.dip):
                return NotChecked(f"{_named(name)} went {_from_to(dip)} at step {dip.since}, and may yet recover")
        if not risen:
            if record.standing.solved:
                return NotChecked("the reward has been near its top from the start, so there was little to learn")
            return NotChecked(f"it is too early to tell after {record.step} step{'s' * (record.step != 1)}")
        name, rise = next(iter(risen.items()))
        said = f"{_named(name)} rose {_from_to(rise)}, starting at step {rise.since}"
        for other in sorted(scores.keys() - risen.keys() - {"training"}):
            bound, scale = scores[other].reading.largest_rise, scores[other].reading.scale
            if bound is not None and bound * scores[name].reading.scale <= rise.size * scale / 2:
                return NotChecked(f"{said}, but {_named(other)} has not followed")
        level_since = scores[name].reading.level_since
        return Passed(f"{said}, and has been level since step {level_since}" if level_since else said)

    def _collapse(self, record: StepRecord, name: str, fall: Change) -> Finding:
        moves = self._memory.moves[name]
        last_good = _last_good_step(name, fall)
        has_model = Evidence.MODEL in record.run.evidence
        kept = record.run.checkpoints and record.run.checkpoints.newest_until(last_good)
        resume = (
            f"resume from {kept}{', which is kept' * (record.run.settings.keep_last_good and has_model)}"
            if kept
            else f"go back to the weights of step {max(last_good, 0)} or earlier"
        )
        if cause := cause_of("progress.collapse", record.open_problems):
            fix = f"this likely follows from {cause}. Mend that, then {resume}."
        elif name != "training":
            fix = f"the training reward has not fallen, so look for a gamed reward or memorised prompts. Then {resume}."
        elif last_good <= 0 and (moves or has_model):
            fix = "it fell from the first steps on, so start again with a lower learning_rate."
        elif moves or has_model:
            fix = f"{resume}, with a lower {'resume_learning_rate' if has_model else 'learning rate'}."
            if has_model and not record.run.settings.max_rollbacks:
                rollback = "max_rollbacks=2" if kept else "max_rollbacks=2 with save_strategy='steps'"
                fix = f"{resume}, with a lower resume_learning_rate, or set {rollback} to have that done for you."
        else:
            fix = f"check that the reward still works and that the prompts have not grown harder. Then {resume}."
        return Finding(
            "progress.collapse",
            "error",
            record.step,
            f"{_named(name).capitalize()} fell {_from_to(fall)}, starting at step {fall.since}.",
            {
                "summary": f"{'; '.join(moves)}." if moves else "nothing else that is logged moved with it.",
                "from": fall.before,
                "to": fall.after,
                "since_step": fall.since,
                "last_good_checkpoint": kept or None,
                "samples": _worst_sample(record),
            },
            fix,
            subject="" if name == "training" else name,
        )

    def _stall(self, record: StepRecord) -> Finding:
        score, memory = self._scores["training"], self._memory
        bound, kls = score.reading.largest_rise, [row[3] for row in memory.history[-10:] if row[3]]
        if cause := cause_of("progress.stalled", record.open_problems):
            fix = f"this likely follows from {cause}. Mend that first."
        elif (memory.tied or 0) > 0.85:
            fix = (
                f"start with the signal: {memory.tied:.0%} of groups tie. Use prompts that the model sometimes solves."
            )
        elif kls and max(kls) < 0.003:
            fix = (
                f"start with the updates: a KL under {max(kls):.1g} means that the policy has hardly moved. Raise "
                "learning_rate."
            )
        else:
            fix = (
                "start with the updates, and try a learning_rate 10 times as high. If that changes nothing, read some "
                "groups: does the reward rank the better completion higher?"
            )
        ruled_out = (
            "" if bound is None else f"; a rise of more than {bound:.2g} from the first half to the second is ruled out"
        )
        # With a group or two a step, a slow rise hides in the noise for hundreds of steps.
        per_step = record.run.groups_per_step or (record.rollouts is not None and score.curve.groups_per_point)
        is_unsure = bool(bound and not cause and per_step and per_step <= 2 and per_step * score.steps < 400)
        return Finding(
            "progress.stalled",
            "info" if is_unsure else "warning",
            record.step,
            f"The reward has not risen in {score.steps:,} steps.",
            {
                "summary": f"it has stayed near {score.curve.mean(0, score.curve.end):.3g}{ruled_out}.",
                "largest_rise": bound,
            },
            fix,
        )


def _worst_sample(record: StepRecord) -> list[dict[str, Any]]:
    if (rollouts := record.rollouts) is None:
        return []
    return rollouts.samples_where(rollouts.total == np.fmin.reduce(rollouts.total, axis=None), most=1)


def _named(score: str) -> str:
    return _NAMES.get(score, f"the reward on {score}")


def _plateau(record: StepRecord, rise: Change, since: int) -> Finding:
    return Finding(
        "progress.plateau",
        "info",
        record.step,
        f"The reward rose {_from_to(rise)}, and has been level since step {since}.",
        {"summary": f"it has not risen in {record.step - since + 1:,} steps.", "since_step": since},
        "none needed if this is good enough, as more steps alone are unlikely to help. If the prompts are solved, use "
        "harder ones. If they are not and entropy is low, the policy has stopped exploring: lower learning_rate.",
    )


def _from_to(change: Change) -> str:
    """With enough decimals to show the change, whatever the scale."""
    decimals = min(max(2, 1 - math.floor(math.log10(change.size or 1))), 12) if change.size < 100 else 0
    return f"from {change.before:z.{decimals}f} to {change.after:z.{decimals}f}"


def _last_good_step(score: str, change: Change) -> int:
    """A step's training rewards are earned by the weights of the step before."""
    return change.since - 1 - (score == "training")
