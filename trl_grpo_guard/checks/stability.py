"""Checks that the policy moves at a safe pace."""

from collections.abc import Iterator

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from .base import Outcome, Passed, check
from .course import RUNAWAY_KL, TRAINING, has_fallen, is_doing_well, is_falling, is_flat, trend_of

LARGE_APPROX_KL = 0.1
_SUDDEN_STEPS = 10
_AGREEING = 2  # standard errors. A KL can climb before the gradients have had time for a proof.
_SPIKE = 10  # times the rest, and times `kl_target`
_SPIKES_THAT_MATTER, _SPIKE_STEPS = 5, 100
_HUGE_SPIKE = 1e3  # as a mean over a step's tokens


def measure(history: History, record: StepRecord) -> None:
    """`kl spikes` has a point for each, with the mean that it made."""
    loss, logged, target = record.loss, record.logged.kl, record.run.settings.kl_target
    if loss is not None and loss.kl is not None:
        if loss.kl.excess > _SPIKE * max(loss.kl.bulk, target) and loss.kl.spikes <= max(3, 0.1 * loss.tokens):
            history.add("kl spikes", loss.kl.bulk + loss.kl.excess, 1)
    elif logged is not None and len(kls := history["kl"].tail(3)) == 3:
        stands_alone = kls[1] > _SPIKE * max(kls[0], kls[2], 5 * target)  # All that logs can show.
        history.add("kl spikes", kls[1] if stands_alone else None, 1)


@check("updates", Evidence.MODEL)
def off_policy(history: History) -> Iterator[Outcome]:
    loss = history.latest.loss
    if loss is None or not loss.approx_kl:  # a batch's first update
        return
    if loss.approx_kl > LARGE_APPROX_KL:
        yield Finding(
            "policy.off_policy",
            "warning",
            history.step,
            "The policy has moved far from the one that sampled the batch that it is still training on.",
            {
                "summary": f"approximate KL is {loss.approx_kl:.2g}, and {loss.clipped:.0%} of tokens are past the "
                "clip range."
            },
            "lower learning_rate, num_iterations or steps_per_generation.",
            magnitude=loss.approx_kl,
        )
    elif history.latest.rollouts is None and loss.approx_kl < LARGE_APPROX_KL / 10:
        yield Passed()


@check("updates", looks_back=True)
def kl_spike(history: History) -> Iterator[Outcome]:
    """A lone spike does no harm, as the gradient is clipped. It matters when it keeps coming, or the reward falls."""
    spikes, loss = history["kl spikes"], history.latest.loss
    if not spikes.count:
        return
    if not (latest := spikes.part(history.step - _SPIKE_STEPS)).count:
        yield Passed()
        return
    is_capped = history.facts.settings.kl_clamp is not None
    is_recent = history.step - spikes.end < _SUDDEN_STEPS
    keep_coming = latest.count >= _SPIKES_THAT_MATTER and (latest.highest > _HUGE_SPIKE or not is_doing_well(history))
    matters = keep_coming or (is_recent and has_fallen(history))
    if not (matters or is_recent):
        return
    evidence: dict[str, object] = {
        "summary": f"the mean KL jumped at {latest.count} of the latest {min(history.step, _SPIKE_STEPS)} steps, to as "
        f"much as {latest.highest:.2g}, from a usual {history['kl'].median(20):.2g}."
    }
    if loss is not None and loss.kl is not None and spikes.end == history.step:
        proof = f" {loss.kl.spikes} of {int(loss.tokens):,} tokens did it now, the largest with {loss.kl.largest:.2g}."
        evidence = {"summary": f"{evidence['summary']}{proof}", "tokens": loss.kl.spikes}
    yield Finding(
        "kl.spike",
        "warning" if matters and not is_capped else "info",
        history.step,
        "A few tokens are far less likely than under the reference, and their KL estimate swamps the rest.",
        evidence,
        "none needed, as kl_clamp caps them."
        if is_capped
        else "none needed for a lone spike. If they keep coming, set kl_clamp, to 10 for instance.",
    )


@check("updates", looks_back=True)
def kl_drift(history: History) -> Iterator[Outcome]:
    """Learning costs KL. So where the user has set no target, only a sudden climb or one that buys nothing counts."""
    settings, series, has_model = history.facts.settings, history["kl"], history.has(Evidence.MODEL)
    points, limit = 3 if has_model else 7, RUNAWAY_KL * settings.kl_target  # A logged KL has its spikes in it.
    if series.count < points:
        return
    kl = series.median(points)
    if kl < limit / 2 or (is_doing_well(history) and not settings.kl_target_is_meant):
        yield Passed()
        return
    is_suspect = settings.kl_target_is_meant or is_falling(history) or is_flat(history)
    buys_reward = history.meter is not None and history.meter.test.evidence > _AGREEING
    if has_model and not (is_suspect or buys_reward):
        is_sudden = series.streak(lambda value: value > 1.5 * settings.kl_target).steps <= _SUDDEN_STEPS
        is_suspect = is_sudden or not trend_of(history, TRAINING).interval[0] > 0
    if kl > limit and is_suspect:
        yield Finding(
            "kl.drift",
            "warning",
            history.step,
            "The policy has drifted far from the reference.",
            {"summary": f"KL is {kl:.2g} a token, spikes aside, against kl_target={settings.kl_target:g}."},
            f"lower learning_rate, or raise beta{'_max' if settings.adaptive_beta else ' or set adaptive_beta=True'}. "
            "If this much drift is meant, raise kl_target.",
            magnitude=kl,
        )
