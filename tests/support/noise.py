"""Made-up noise, as when rows of like difficulty come in order."""

import numpy as np
from scipy.signal import lfilter

from trl_grpo_guard.stats import Series


def autocorrelated(seed, steps, rho):
    """Stationary AR(1), with a std of 1."""
    shocks = np.random.default_rng(seed).normal(size=steps)
    shocks[1:] *= (1 - rho**2) ** 0.5
    return lfilter([1], [1, -rho], shocks)


def series_of(values, weight=1, every=1):
    series = Series()
    for row, value in enumerate(values, 1):
        series.add(row * every, float(value), weight * every, every)
    return series
