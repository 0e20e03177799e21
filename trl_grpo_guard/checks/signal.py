"""Do rewards vary within groups? Only then do they teach. Tied at full marks a group is solved, which is no fault."""

from collections.abc import Iterator

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History, once_a_step
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import live_groups
from ..stats import Stretch, is_surely_above
from .base import NotChecked, Outcome, Passed, check
from .course import LASTING_STEPS, has_fallen, is_doing_well, is_zero_sum, rises
from .entropy import COLLAPSED_ENTROPY
from .learning import is_proved
from .measurements import group_rewards
from .solved import is_solved, solved_groups

_DEAD, _ALIVE = 0.9, 0.8  # shares of groups that tie
_MOSTLY_STUCK = 0.25  # of groups, tied short of full marks
_FEWEST_GROUPS, _FEWEST_POINTS = 16, 7
_NEAR_TIE, _MANY_NEAR_TIES = 0.15, 0.15  # of the batch's largest std, and of groups


def measure(history: History, record: StepRecord) -> None:
    rollouts, logged, run = record.rollouts, record.logged, record.run
    if rollouts is not None and history.has(Evidence.ROLLOUTS):
        tied = rollouts.routes != "train" if run.settings.group_routing else ~live_groups(rollouts)
        history.add("tied", np.count_nonzero(tied) / len(tied))
        history.add("stuck", np.count_nonzero(tied & ~solved_groups(history)) / len(tied) if tied.any() else 0.0)
        std = group_rewards(history)[2]
        # Under 1e-4, TRL's epsilon keeps the advantages small.
        history.add("near ties", np.count_nonzero((std > 1e-4) & (std < _NEAR_TIE * np.fmax.reduce(std))) / len(std))
    elif history.has(Evidence.ROLLOUTS):
        return
    elif run.objective.scales_by_batch:  # TRL then logs the batch's ties. With no advantages there is no gradient.
        history.add("tied", None if logged.grad_norm is None else float(logged.grad_norm == 0))
    elif logged.tied is not None:
        history.add("tied", logged.tied if 0 <= logged.tied <= 1 else None)
    elif (spread := history["spread/training"]).end == record.step and spread.latest >= 0:
        # Older logs have the mean std within groups, which shrinks with the share of groups that vary.
        largest = history.notes["largest std"] = max(history.notes.get("largest std", 0.0), spread.recent(10).mean)
        history.add("tied", 1 - min(spread.latest / largest, 1.0) if largest else 1.0)


@check("signal", looks_back=True)
def signal(history: History) -> Iterator[Outcome]:
    tied, has_rollouts = history["tied"], history.has(Evidence.ROLLOUTS)
    if not tied.count:
        yield NotChecked("the logs do not say how many groups tie")
        return
    latest = tied.recent(LASTING_STEPS, 2 * _FEWEST_GROUPS)
    stuck = history["stuck"].between(latest.since - 1).mean
    if latest.mean < _ALIVE and history.facts.objective.scales_by_batch and not has_rollouts:
        yield Passed()
        yield NotChecked("with rewards scaled by batch, the logs do not show which groups tie")
    elif latest.mean < _ALIVE or stuck <= _MOSTLY_STUCK:
        solved = f", and {latest.mean - stuck:.0%} are solved" if latest.mean - stuck >= 0.005 else ""
        yield Passed(f"rewards vary in {1 - latest.mean:.0%} of the latest {latest.weight:,.0f} groups{solved}")
    elif dead := dead_stretch(history):
        may_be_solved = is_proved(history) if is_zero_sum(history) else not has_rollouts and is_doing_well(history)
        yield _solved_or_stuck(history, dead) if may_be_solved else _weak_signal(history, dead)
        yield NotChecked(f"{dead.mean:.0%} of the latest groups tie", is_a_doubt=True)
    elif latest.mean == 1 and tied.weight < _FEWEST_GROUPS:
        yield NotChecked(f"rewards vary in none of {tied.weight:.0f} groups, which is too few to tell")
    else:
        yield NotChecked(f"{latest.mean:.0%} of the latest groups tie, which leaves little signal", is_a_doubt=True)


@check("signal", Evidence.MODEL, looks_back=True)
def amplified_noise(history: History) -> Iterator[Outcome]:
    facts, near = history.facts, history["near ties"].recent(weight=4 * _FEWEST_GROUPS)
    if facts.settings.group_routing or not facts.objective.scales_by_group:
        return
    if near.mean >= _MANY_NEAR_TIES and near.total >= 3:
        yield Finding(
            "signal.noise_amplified",
            "info",
            history.step,
            "Nearly tied groups get advantages as large as those of groups that really differ.",
            {"summary": f"{near.total:,.0f} of {near.weight:,.0f} groups have under 15% of the batch's top std."},
            "set scale_rewards='none' or 'batch', or group_routing=True to leave them out.",
        )


@once_a_step
def dead_stretch(history: History) -> Stretch | None:
    """The latest groups, if more of them tie than chance or a short dip would explain."""
    tied, wait = history["tied"], history.facts.settings.signal_steps
    has_rollouts = history.has(Evidence.ROLLOUTS)
    if not tied.count:
        return None
    if tied.lowest == 1:  # None has ever differed.
        enough = 2 if history.final and has_rollouts else _FEWEST_GROUPS
        return tied.between(tied.start) if tied.weight >= enough or tied.count >= wait else None
    fewest_steps = tied.end - int(tied.steps[-_FEWEST_POINTS - 1]) if len(tied) > _FEWEST_POINTS else history.step
    for steps in (LASTING_STEPS, wait // 6, wait // 4, wait // 2, wait):
        stretch = tied.recent(max(steps, fewest_steps), _FEWEST_GROUPS)
        has_waited = stretch.steps >= wait or (history.final and steps == wait)
        if stretch.mean > (1 + _DEAD) / 2 and has_waited and stretch.weight >= _FEWEST_GROUPS:
            return stretch
        if stretch.mean > _DEAD:
            # The fewer tied before, the sooner a run of ties is more than chance. After a collapse it is no surprise.
            earlier = 0.0 if has_fallen(history) else tied.between(0, stretch.since - 1).mean
            if is_surely_above(tied, max(min(_ALIVE, earlier + 0.2), 0.5), stretch.since - 1):
                return stretch
    return None


def _solved_or_stuck(history: History, dead: Stretch) -> Finding:
    course, source = "after the reward rose" if rises(history) else "at the best reward seen", "Logs"
    if is_zero_sum(history):
        course, source = "after the model learned", "A reward that ranks within the group"
    return Finding(
        "signal.weak",
        "info",
        history.step,
        f"Groups tie {course}, so the task looks solved and there is little left to learn.",
        {
            "summary": f"{dead.mean:.0%} of the latest groups tie, at a mean reward of "
            f"{history['training'].between(dead.since - 1).mean:.3g}. {source} cannot tell whether that is full marks."
        },
        "if it is, stop the run or use harder prompts. If it is not, the policy has stopped exploring.",
    )


def _weak_signal(history: History, dead: Stretch) -> Finding:
    rollouts, entropy, mean = history.latest.rollouts, history["entropy"].latest, history["training"]
    summary = f"they vary in {dead.weight - dead.total:,.0f} of the latest {dead.weight:,.0f} groups"
    if history.has(Evidence.ROLLOUTS):
        summary += f"; {history['stuck'].between(dead.since - 1).total:,.0f} tie short of success."
    else:
        summary = f"{dead.mean:.0%} of the latest groups tie" + f", at a mean reward of {mean.latest:.3g}" * bool(
            mean.count
        )
        summary += ". Logs cannot tell whether that is full marks." if mean.lowest == mean.highest else "."
    evidence: dict[str, object] = {"summary": summary}
    if rollouts is not None:
        group = int((live_groups(rollouts) | solved_groups(history)).argmin())
        returned = dict(zip(history.facts.reward_names, rollouts.rewards[group, 0].tolist(), strict=True))
        evidence["samples"] = [rollouts.sample(group) | (returned if len(returned) > 1 else {})]
    fix = (
        f"the reward rose, and then the policy stopped exploring (entropy is {entropy:.2g}). Go back to a checkpoint "
        "from before, and lower learning_rate or set TRL's entropy_coef."
        if entropy < COLLAPSED_ENTROPY and is_doing_well(history) and not is_solved(history)
        else "check that the reward reads the completion and that sampling is not greedy. If the tasks are too hard, "
        "raise num_generations, or use group_routing with stages."
    )
    message = "Rewards hardly differ within groups, so there is almost nothing to learn from."
    # It has solved a good part of its rows, and only has nothing left to learn from the rest.
    has_learned = is_doing_well(history) and history["stuck"].between(dead.since - 1).mean < _DEAD
    return Finding("signal.weak", "info" if has_learned else "warning", history.step, message, evidence, fix)
