"""Does the policy keep exploring, and keep making sense?"""

from collections.abc import Iterator

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import finite_mean, successes
from .base import Outcome, Passed, check
from .course import LASTING_STEPS, has_fallen, is_doing_well, is_falling, is_stalled
from .metrics import tool_choices
from .solved import height

COLLAPSED_ENTROPY = 0.3  # nats
_COLLAPSE = {"tool": ("tool entropy", 2), "token": ("entropy", 10)}  # the series, and how many times under its peak
_EXPLOSION = 1.6, 0.7  # times its lowest, and nats above it
_POINTS = 5  # over which a level must hold


def measure(history: History, record: StepRecord) -> None:
    """`solved rows` is the rate of success, counting the rows that routing passed over."""
    rollouts, settings = record.rollouts, record.run.settings
    history.add("tool entropy", record.metrics.get("entropy/tool"))
    if rollouts is not None and settings.success_is_defined:
        fresh = successes(rollouts.score[rollouts.kinds == "fresh"], settings)
        if rows := len(fresh) + sum(record.passed_over.values()):
            solved = (finite_mean(fresh) or 0.0) * len(fresh) + record.passed_over.get("mastered", 0)
            history.add("solved rows", solved / rows)


@check("updates", looks_back=True)
def entropy(history: History) -> Iterator[Outcome]:
    """Low entropy is what a solved task looks like too, so this also asks that the task is not solved."""
    if history["solved rows"].count:
        is_unsolved = history["solved rows"].recent(_POINTS).mean < 0.5
    elif history.has(Evidence.ROLLOUTS):  # With no mark to reach, a run that has risen may be done.
        is_unsolved = height(history) < 0.5 and not is_doing_well(history)
    else:
        is_unsolved = is_falling(history) or (is_stalled(history) and history.trend("entropy").is_falling)
    for choice, (name, fall) in _COLLAPSE.items() if is_unsolved else ():
        series, rollouts = history[name], history.latest.rollouts
        now = series.recent(_POINTS, weight=_POINTS).mean
        if (
            now < COLLAPSED_ENTROPY
            and series.count >= _POINTS
            and now < (peak := series.smoothed(_POINTS).max()) / fall
        ):
            top = tool_choices(rollouts).most_common(1) if rollouts else []
            yield Finding(
                "entropy.collapse",
                "warning",
                history.step,
                f"One {choice} choice has taken over while the task is unsolved, so nothing else gets tried.",
                {
                    "summary": f"entropy over {choice}s fell from {peak:.2f} to {now:.2f} nats.",
                    "over": f"{choice}s",
                    "samples": [rollouts.sample(0) | ({"most_called": top[0][0]} if top else {})] if rollouts else [],
                },
                "set TRL's entropy_coef or use_adaptive_entropy, lower learning_rate, and check whether giving up "
                "earns more than trying.",
            )
            return
    if not is_unsolved or history["entropy"].recent(_POINTS).mean > 2 * COLLAPSED_ENTROPY:
        yield Passed()


@check("updates", looks_back=True)
def entropy_explosion(history: History) -> Iterator[Outcome]:
    series, (factor, nats) = history["entropy"], _EXPLOSION
    if not series.latest > series.lowest + nats / 2:
        yield Passed()
        return
    low = min(float(series.smoothed(3).min()), series.values[0])
    limit = max(factor * low, low + nats)
    high = series.streak(lambda value: value > limit)
    is_pushed = history.facts.objective.entropy_coef > 0 and is_falling(history)
    # More variety at no cost in reward is no fault.
    if series.recent(LASTING_STEPS).mean < (low + limit) / 2 or is_doing_well(history):
        yield Passed()
    if high.points and not is_doing_well(history) and (high.steps >= LASTING_STEPS or is_pushed or has_fallen(history)):
        yield Finding(
            "entropy.explosion",
            "warning",
            history.step,
            "Entropy has climbed, so completions are turning into noise.",
            {
                "summary": f"it went from {low:.2f} to {high.mean:.2f} nats, and has been high since step "
                f"{high.since}.",
                "since_step": high.since,
            },
            "lower entropy_coef if it is set. Otherwise lower learning_rate, and go back to a checkpoint from before.",
        )
