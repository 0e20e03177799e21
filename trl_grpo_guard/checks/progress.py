"""Is it learning? By the outcomes, which show a bad run whatever the cause, and else by the gradients."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History, once_a_step
from ..monitor.records import Evidence
from ..stats import Fall, Trend
from . import course, learning
from .base import Doubt, NotChecked, Outcome, Passed, check
from .course import TRAINING, is_falling, rises, scores_of, spread_of, trend_of
from .solved import SOLVED_HEIGHT, is_solved
from .swap import unearned_reward

_NAMES = {TRAINING: "the reward", "evaluation": "the evaluation reward", "shadow": "the shadow score"}
_JUMPS = {"learning_rate": "the learning rate", "grad_norm": "the gradient norm", "kl": "the KL"}
_SHIFTS = {"entropy": "entropy", "length": "the mean length"}
_STEPS_BEFORE_A_FALL, _USUAL_POINTS = 6, 20  # in which its cause may lie, and from which the usual value is taken
_HARDLY_MOVED, _MOVED = 0.003, 0.03  # KL a token
_ENTROPY_MOVED = 0.1  # of its usual value
_SHORTEST_PLATEAU, _WORTH_GOING_ON = 30, 0.2  # steps, and a share of the rise so far


@check("progress", looks_back=True)
def collapse(history: History) -> Iterator[Outcome]:
    yield Passed()
    for name, fall in (history.dips | history.falls).items():
        yield Doubt(_last_good_step(name, fall), is_likely=name == TRAINING and is_falling(history))
    if fallen := [name for name in scores_of(history) if name in history.falls]:
        yield _collapse(history, fallen[0], history.falls[fallen[0]])


@check("progress", looks_back=True)
def stall(history: History) -> Iterator[Outcome]:
    if (is_proved := learning.is_proved(history)) or not course.is_flat(history):
        if is_proved or history.falls or rises(history) or is_solved(history) or history.final:
            yield Passed()
        return
    series, bound = history[TRAINING], trend_of(history, TRAINING).largest_rise
    kl, tied = history["kl"].median(10), history["tied"].recent(20).mean
    is_sure = course.is_stalled(history) or (history.final and 0 < kl < _HARDLY_MOVED and not is_solved(history))
    if not (is_sure or history.final):
        return
    if tied > 0.85 and not kl > _MOVED:
        fix = f"start with the signal: {tied:.0%} of groups tie. Use prompts that the model sometimes solves."
    else:
        fix = _advice_on_the_rate(history, kl)
    yield Finding(
        "progress.stalled",
        "warning" if is_sure else "info",
        history.step,
        f"The reward has {'not risen' if is_sure else 'shown no rise'} in {series.end - series.start:,} steps.",
        {
            "summary": f"it has stayed near {series.between(series.start).mean:.3g}; a rise of more than {bound:.2g} "
            "over the run is ruled out.",
            "largest_rise": bound,
        },
        fix,
    )


@check("progress", looks_back=True)
def plateau(history: History) -> Iterator[Outcome]:
    if (lately := _latest_trend(history)) is None:
        return
    rise = rises(history)[TRAINING]
    if _is_level(history):
        yield Finding(
            "progress.plateau",
            "info",
            history.step,
            f"The reward rose {from_to(rise)}, and has been level since step {rise.arrived}.",
            {
                "summary": f"a further rise of more than {lately.largest_rise:.2g} is ruled out.",
                "since_step": rise.arrived,
            },
            "none needed if this is good enough, as more steps alone are unlikely to help. If the prompts are solved, "
            "use harder ones. If they are not and entropy is low, the policy has stopped exploring: lower "
            "learning_rate.",
        )
    elif lately.is_rising and lately.gain > _WORTH_GOING_ON * rise.change / 2:
        yield Passed()


@check("progress")
def progress(history: History) -> Iterator[Outcome]:
    """The proof that it learns, or why there is none."""
    if obstacle := _why_no_proof(history):
        yield NotChecked(obstacle)
        return
    if risen := rises(history):
        name, rise = next(iter(risen.items()))
        said, gain = f"{_named(name)} rose {from_to(rise)}, starting at step {rise.since}", rise.change
        said += f", and has been level since step {rise.arrived}" if _is_level(history) else ""
    elif history.meter and learning.is_proved(history):
        name, said, gain = TRAINING, learning.proof(history.meter), history.meter.gain
        if (trend := trend_of(history, name)).interval[0] > 0:
            said = f"the reward went {from_to(trend)}, and {said}"
    else:
        yield NotChecked(_why_no_rise(history) + learning.why_no_proof(history))
        return
    share = gain / (spread_of(history, name, 10**6) or gain)
    for other in sorted({*scores_of(history)} - risen.keys() - {TRAINING}):
        if trend_of(history, other).rules_out(share * spread_of(history, other) / 2):
            yield NotChecked(f"{said}, but {_named(other)} has not followed")
            return
    if history.final and unearned_reward(history):
        yield NotChecked(f"{said}, but completions earn as much against other rows")
        return
    yield Passed(said + (_by_reward(history) if history.final else ""))


def _advice_on_the_rate(history: History, kl: float) -> str:
    """Only as far as something shows how much the policy moves."""
    read = "Read some groups: does the reward rank the better completion higher?"
    entropy, usual = history.trend("entropy"), history["entropy"].median(10)
    if (meter := history.meter) and meter.too_low > learning.FAR_OFF:
        return f"each update hardly moves the policy, so {learning.try_the_good_rate(meter)}"
    if meter and meter.test.count:
        return f"each update moves the policy enough, so a higher rate is unlikely to help. {read}"
    if 0 < kl < _HARDLY_MOVED:  # The KL grows with the square of the rate.
        times = float(f"{math.sqrt(_MOVED / kl):.1g}")
        return f"a KL of {kl:.1g} means that the policy has hardly moved. Raise learning_rate, about {times:g}-fold."
    if kl > _MOVED:
        return f"the policy moves already (the KL is {kl:.2g}), so a higher rate is unlikely to help. {read}"
    if (entropy.is_rising or entropy.is_falling) and abs(entropy.change) > _ENTROPY_MOVED * usual:
        return f"the policy moves already (entropy went {from_to(entropy)}), so a higher rate may not help. {read}"
    if history["entropy"].count and entropy.rules_out(_ENTROPY_MOVED * usual):
        return f"entropy has not moved either, so the policy may hardly change: try a higher learning_rate. {read}"
    return f"these logs do not show whether the learning rate is the cause. GuardCallback measures that. {read}"


def from_to(change: Fall | Trend) -> str:
    """With enough decimals to show the change, whatever the scale."""
    size = abs(change.after - change.before)
    decimals = min(max(2, 1 - math.floor(math.log10(size or 1))), 12) if size < 100 else 0
    return f"from {change.before:z.{decimals}f} to {change.after:z.{decimals}f}"


@once_a_step
def _latest_trend(history: History) -> Trend | None:
    """Of the reward over the later half of a run that rose.

    A slow rise adds up, so its pace is carried over the steps that are left.
    """
    if TRAINING not in rises(history) or is_falling(history) or (steps := history.step // 2) < _SHORTEST_PLATEAU:
        return None
    trend = history.trend(TRAINING, since=steps)
    times = max(((history.facts.planned_steps or 0) - history.step) / steps, 1)
    return replace(trend, gain=trend.gain * times, error=trend.error * times)


def _is_level(history: History) -> bool:
    if (lately := _latest_trend(history)) is None or (rise := rises(history)[TRAINING]).arrived > 0.6 * history.step:
        return False
    return lately.rules_out(_WORTH_GOING_ON * rise.change)


def _why_no_proof(history: History) -> str:
    series = history[TRAINING]
    if not scores_of(history):
        return "no reward was logged"
    if not history["updated"].highest > 0:
        return "no update was made"
    if series.count and history.step - series.end > max(30, 3 * series.end / series.count):
        return f"no finite reward has been logged since step {series.end}"
    for name, dip in (history.dips | history.falls).items():
        if is_falling(history, name):
            return f"{_named(name)} went {from_to(dip)} at step {dip.since}, too lately to tell a dip from a collapse"
    return ""


def _why_no_rise(history: History) -> str:
    steps = f"{history.step:,} step{'s' * (history.step != 1)}"
    if is_solved(history) and history["height"].between(0, history["height"].start + 5).mean > SOLVED_HEIGHT:
        return "the reward has been near its top from the start, so there was little to learn"
    if is_solved(history) and not history.has(Evidence.ROLLOUTS):
        return "most groups tie at the best reward seen, and logs cannot tell whether that is solved or stuck"
    if course.is_zero_sum(history):
        return "the reward's mean never moves, as with a rank within the group, so it cannot show progress"
    if not history.final:
        return f"it is too early to tell after {steps}"
    low, high = trend_of(history, TRAINING).interval
    if math.isinf(high):
        return f"the run is too short to show a rise, at {steps}"
    if low > 0:
        went = from_to(trend_of(history, TRAINING))
        return f"the reward went {went} in {steps}, which a drift in the prompts could do too"
    return f"over {steps}, the reward changed by between {low:+.2g} and {high:+.2g}"


def _by_reward(history: History) -> str:
    """All of a rise can be format, while what matters stands still."""
    weights = history.facts.weights_by_reward
    courses: dict[str, list[str]] = {"rose": [], "did not": [], "fell": []}
    for name in (name for name in history.names("reward/") if weights.get(name, 1)):
        trend = history.trend(f"reward/{name}")
        courses["rose" if trend.is_rising else "fell" if trend.is_falling else "did not"].append(name)
    if not courses["rose"] or sum(map(len, courses.values())) < 2:
        return ""
    return f" ({'; '.join(f'{_listed(names)} {went}' for went, names in courses.items() if names)})"


def _listed(names: list[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _named(score: str) -> str:
    return _NAMES.get(score, f"the reward on {score}")


def _last_good_step(score: str, fall: Fall) -> int:
    """A step's training rewards are earned by the weights of the step before."""
    return fall.since - 1 - (score == TRAINING)


def _collapse(history: History, name: str, fall: Fall) -> Finding:
    facts, rollouts, has_model = history.facts, history.latest.rollouts, history.has(Evidence.MODEL)
    moves, last_good = list(_moves(history, fall.since)), _last_good_step(name, fall)
    kept = facts.checkpoints and facts.checkpoints.newest_until(last_good)
    resume = (
        f"resume from {kept}{', which is kept' * (facts.settings.keep_last_good and has_model)}"
        if kept
        else f"go back to the weights of step {max(last_good, 0)} or earlier"
    )
    if name != TRAINING:
        fix = f"the training reward has not fallen, so look for a gamed reward or memorised prompts. Then {resume}."
    elif not (moves or has_model):
        fix = f"check that the reward still works and that the prompts have not grown harder. Then {resume}."
    elif last_good <= 0:
        fix = "it fell from the first steps on, so start again with a lower learning_rate."
    elif has_model and not facts.settings.max_rollbacks:
        rollback = "max_rollbacks=2" if kept else "max_rollbacks=2 with save_strategy='steps'"
        fix = f"{resume}, with a lower resume_learning_rate, or set {rollback} to have that done for you."
    else:
        fix = f"{resume}, with a lower {'resume_learning_rate' if has_model else 'learning rate'}."
    worst = rollouts.samples_where(rollouts.total == np.fmin.reduce(rollouts.total, axis=None), 1) if rollouts else []
    return Finding(
        "progress.collapse",
        "error",
        history.step,
        f"{_named(name).capitalize()} fell {from_to(fall)}, starting at step {fall.since}.",
        {
            "summary": f"{'; '.join(moves)}." if moves else "nothing else that is logged moved with it.",
            "from": fall.before,
            "to": fall.after,
            "since_step": fall.since,
            "last_good_checkpoint": kept or None,
            "samples": worst,
        },
        fix,
        subject="" if name == TRAINING else name,
    )


def _moves(history: History, since: int) -> Iterator[str]:
    """A phrase for each other value that moved with a fall."""
    for key, name in (_JUMPS | _SHIFTS | {"truncated": "the share cut off"}).items():
        if (series := history[key]).count < 2:
            continue
        split = max(since - _STEPS_BEFORE_A_FALL - 1, series.steps[0])
        before, after = series.part(until=split), series.part(split)
        usual, now = before.median(_USUAL_POINTS), after.median(3)
        if key in _JUMPS:  # These do their harm in a step or two, so their largest value counts.
            ramp = series.part(until=after.steps[np.argmax(after.values)]).values if after.count else []
            is_a_warm_up = key == "learning_rate" and all(earlier < later for earlier, later in pairwise(ramp))
            if after.highest > 3 * max(before.tail(_USUAL_POINTS)) > 0 and not is_a_warm_up:
                high = [
                    int(at) for at, value in zip(after.steps, after.values, strict=True) if value >= after.highest / 2
                ]
                when = f"step {high[0]}" if len(high) == 1 else f"steps {high[0]} to {high[-1]}"
                times = after.highest / (usual or before.highest)
                yield f"{name} reached {after.highest:.2g} at {when}, {times:.3g} times its usual size"
        elif key not in _SHIFTS:
            if abs(now - usual) > 0.25:
                yield f"{name} went from {usual:.0%} to {now:.0%}"
        elif (now < usual / 1.5 or now > usual * 1.5) and abs(now - usual) > 0.05:
            yield f"{name} went from {usual:.3g} to {now:.3g}"
