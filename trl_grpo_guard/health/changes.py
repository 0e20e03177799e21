"""Finds where a curve rose or fell by more than its noise."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .curve import Curve

_TINY = 1e-300
_STRETCHES = (1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144)  # in rows


@dataclass(frozen=True)
class Level:
    """The mean of a stretch."""

    mean: float
    noise: float  # the variance of one point
    points: float
    until: int  # its last step
    luck: float = 0.0  # how much of the mean may come from having been chosen as the best

    @property
    def error(self) -> float:
        return math.sqrt(self.noise / self.points)


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    errors: float  # its size in standard errors
    since: int  # its first step
    lasted: int = 0  # the steps for which most of it has held

    @property
    def size(self) -> float:
        return abs(self.after - self.before)


def level_of(curve: Curve, start: int, end: int) -> Level:
    noise, points = float(curve.noise_in(start, end)), float(curve.size(start, end))
    return Level(float(curve.mean(start, end)), noise, points, int(curve.steps[end]))


def peak_of(curve: Curve) -> Level:
    """The highest level that the curve can be shown to have held."""
    lengths = [length for length in _STRETCHES if length <= curve.end]
    starts = np.concatenate([np.arange(curve.end - length + 1) for length in lengths])
    ends = starts + np.repeat(lengths, [curve.end - length + 1 for length in lengths])
    sizes = curve.size(starts, ends)
    noise = np.maximum(
        np.maximum(curve.noise_in(starts, ends), curve.noise), curve.guess_in(starts, ends) / np.sqrt(sizes)
    )
    # The best of k stretches is about sqrt(2 ln k) errors high by chance, and more where a few rewards are large.
    chances = np.log(curve.counts[ends] / sizes)
    errors = np.sqrt(noise / sizes)
    luck = (np.sqrt(2 * chances) + (chances + (not curve.knows_noise)) / sizes) * errors
    best = int((curve.mean(starts, ends) - luck - 4 * errors).argmax())
    return replace(
        level_of(curve, int(starts[best]), int(ends[best])), noise=float(noise[best]), luck=float(luck[best])
    )


def fall_from(curve: Curve, peak: Level, not_before: int, least: float) -> Change | None:
    """The surest fall of at least `least` that reaches the present. One that is already mending is none."""
    end = curve.end
    starts = np.arange(min(curve.place_of(max(peak.until, not_before)), end - 1), end)
    drops, sizes = peak.mean - curve.mean(starts, end), curve.size(starts, end)
    variance = np.maximum(curve.noise_in(starts, end), peak.noise) / sizes + peak.error**2
    errors = (drops - peak.luck) / np.sqrt(variance + _TINY)
    best = int(np.where(drops > least, errors, -np.inf).argmax())
    drop, start = float(drops[best]), int(starts[best])
    lately = float(curve.mean(max(end - max((end - start) // 3, 3), start), end))
    if drop <= least or lately > peak.mean - 0.75 * drop:
        return None
    # It began where the curve last left the top third of the way down.
    since, mostly_since = (curve.steps[starts[((drops - drop * share) * sizes).argmax()]] for share in (1 / 3, 2 / 3))
    sure = min(float(errors[best]), _surest_order(peak.points, float(sizes[best]), curve.groups_per_point))
    return Change(peak.mean, lately, sure, int(since) + 1, int(curve.steps[end] - mostly_since))


def _surest_order(high: float, low: float, groups: float) -> float:
    """In standard errors, how unlikely it is that all high groups come before all low ones. No fall is surer."""
    orders = math.lgamma((high + low) * groups + 1) - math.lgamma(high * groups + 1) - math.lgamma(low * groups + 1)
    return math.sqrt(2 * orders)


def rise_of(curve: Curve) -> Change | None:
    """The surest step up, from all that came before it to all that came after, if the latest points keep it."""
    end = curve.end
    if end < 2:
        return None
    splits = np.arange(1, end)
    sizes = curve.size(0, splits), curve.size(splits, end)
    gains = curve.mean(splits, end) - curve.mean(0, splits)
    noises = np.maximum(curve.noise_in(0, splits), curve.noise), np.maximum(curve.noise_in(splits, end), curve.noise)
    errors = gains / np.sqrt(noises[0] / sizes[0] + noises[1] / sizes[1] + _TINY)
    if not curve.knows_noise:  # The mean of a few points is far from normal.
        errors = np.where(sizes[1] < 3, 0.0, errors / (1 + 0.4 / sizes[0] + 2 / sizes[1]))
    split = int(splits[errors.argmax()])
    first = level_of(curve, 0, min(max(place_at_share(curve, 0.1), 5), split))
    lately = level_of(curve, min(max(place_at_share(curve, 0.8), split), end - 1), end)
    gain = lately.mean - first.mean
    climb = _steady_climb(curve)
    if gain <= max(gains[split - 1] / 2, 2 * math.hypot(first.error, lately.error) * (climb < 3.5)):
        return None
    places = np.arange(split + 1)
    ahead = (curve.mean(places, end) - first.mean - gain / 5) * curve.size(places, end)
    return Change(first.mean, lately.mean, max(float(errors[split - 1]), climb), int(curve.steps[ahead.argmax()]) + 1)


def _steady_climb(curve: Curve) -> float:
    """In standard errors, by Kendall's test. In a short curve a steep rise inflates the noise, but the order tells."""
    if not 7 <= (count := curve.end) <= 14:
        return 0.0
    values = curve.mean(np.arange(count), np.arange(count) + 1)
    ordered = np.triu(np.sign(np.round(values[None] - values[:, None], 12))).sum()
    # For so few points, the normal approximation understates a surprise by at least this much.
    return float(ordered / math.sqrt(count * (count - 1) * (2 * count + 5) / 18)) + 0.3


def gain_between_halves(curve: Curve, start: int) -> tuple[float, float]:
    """How much higher the later half of the stretch from `start` is than the earlier half, and the error of that."""
    middle = int(curve.counts.searchsorted((curve.counts[start] + curve.points) / 2))
    middle = min(max(middle, start + 1), curve.end - 1)
    earlier, later = level_of(curve, start, middle), level_of(curve, middle, curve.end)
    return later.mean - earlier.mean, math.hypot(earlier.error, later.error)


def place_of_arrival(curve: Curve, rise: Change) -> int:
    """From here on the curve has nine tenths of its rise."""
    places = np.arange(curve.end)
    return int(((curve.mean(places, curve.end) - rise.after + rise.size / 10) * curve.size(places, curve.end)).argmax())


def place_at_share(curve: Curve, share: float) -> int:
    return int(curve.counts.searchsorted(share * curve.points))
