"""On made-up curves whose truth is known: how good the chosen checkpoint is, and how often equal runs are told apart.

Each curve gains about 1, and the noise of a step has a std of 0.2.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.signal import lfilter

from trl_grpo_guard.monitor.verdict import find_best
from trl_grpo_guard.stats import Series
from trl_grpo_guard.stats.trend import final_mean

_SHAPES = {
    "steady rise": lambda time: time,
    "plateau": lambda time: 1 - np.exp(-8 * time),
    "peak and decline": lambda time: 1 - np.exp(-6 * time) - 1.2 * np.clip(time - 0.5, 0, 1),
}
_RUNS, _NOISE, _SEED = 100, 0.2, 7


def _series(values: np.ndarray) -> Series:
    series = Series()
    for step, value in enumerate(values.tolist(), start=1):
        series.add(step, value)
    return series


def _trial(truth: np.ndarray, rho: float, random: np.random.Generator) -> dict[str, float]:
    steps = len(truth)
    noises = lfilter([np.sqrt(1 - rho**2)], [1, -rho], random.normal(size=(2, steps + 50)))[:, 50:]
    seen, twin = truth + _NOISE * noises
    saved, width = range(steps // 10, steps + 1, steps // 10), steps // 20
    best = find_best(defaultdict(Series, training=_series(seen)), [], [], {s: Path(str(s)) for s in saved})
    choices = {
        "guard": int(best.checkpoint),
        "last": steps,
        "highest": max(saved, key=lambda step: seen[step - 1]),
        "moving_average": max(saved, key=lambda step: seen[max(step - 1 - width, 0) : step + width].mean()),
    }
    top = max(truth[step - 1] for step in saved)
    (ours, our_error), (theirs, their_error) = (final_mean(_series(each)) for each in (seen, twin))
    margin = 2 * np.hypot(our_error, their_error)
    return {f"loss_{name}": top - truth[step - 1] for name, step in choices.items()} | {
        "equal_told_apart": abs(ours - theirs) > margin,
        "gap_told_apart": ours + 2 * _NOISE - theirs > margin,
        "could_stop": best.enough_at is not None,
        "stop_loses_a_fifth": best.enough_at is not None and top - truth[best.enough_at - 1] > 0.2,
    }


def measure() -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(_SEED)
    for steps, rho in ((100, 0.0), (100, 0.6), (100, 0.9), (400, 0.0), (400, 0.6), (400, 0.9)):
        for shape, curve in _SHAPES.items():
            trials = [_trial(curve(np.arange(1, steps + 1) / steps), rho, random) for _ in range(_RUNS)]
            means = {key: round(float(np.mean([trial[key] for trial in trials])), 3) for key in trials[0]}
            yield {"shape": shape, "steps": steps, "rho": rho, **means}
