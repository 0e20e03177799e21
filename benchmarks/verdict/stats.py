"""The error rates and the delay of the three tests, on made-up runs that go through `Monitor` step by step."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from tests.support.noise import autocorrelated
from trl_grpo_guard import StepRecord
from trl_grpo_guard.checks.curves import follow_falls, rises
from trl_grpo_guard.monitor.monitor import Monitor
from trl_grpo_guard.monitor.records import Logged, RunFacts
from trl_grpo_guard.stats import Series, is_surely_above

RHOS = (0.0, 0.3, 0.6, 0.9)
FIRST_SEED = 10_000  # The tests were tuned on other draws.
# Steps, groups a step, and steps a row. With one group, most steps earn nearly all or nothing.
FLAT = ((50, 8, 1), (200, 8, 1), (200, 1, 1), (1000, 8, 10))
RUNS, NOISE, SPREAD = 100, 0.08, 0.45


def _follow(rewards: np.ndarray, groups: int, every: int, spread: float) -> tuple[int | None, bool, bool]:
    """The step of the first collapse, whether a rise was ever said, and whether one is at the end."""
    monitor, collapse, ever = Monitor(RunFacts(groups_per_step=groups)), None, False
    rows = rewards.reshape(-1, every).mean(axis=1).tolist()
    for row, reward in enumerate(rows, 1):
        monitor.remember(
            StepRecord(row * every, row == len(rows), {}, None, monitor.facts, Logged(every, reward, spread))
        )
        follow_falls(monitor.history)
        collapse = collapse or (row * every if monitor.history.falls else None)
        ever |= bool(rises(monitor.history))
    return collapse, ever, bool(rises(monitor.history))


def _flat(rho: float) -> Iterator[tuple[int | None, bool, bool]]:
    for seed, (_, (steps, groups, every)) in enumerate(product(range(RUNS), FLAT), FIRST_SEED):
        noise = autocorrelated(seed, steps, rho)
        if groups == 1:
            draws = np.random.default_rng(seed + 1)
            chances = ndtr(1 + 1.5 * noise + draws.normal(size=steps))
            yield _follow(draws.binomial(8, chances) / 8, groups, every, 0.0)
        else:
            yield _follow(0.5 + NOISE * noise, groups, every, SPREAD)


def _delays(rho: float, before: int) -> list[float]:
    delays = []
    for seed in range(FIRST_SEED, FIRST_SEED + 2 * RUNS):
        rewards = 0.7 + NOISE * (autocorrelated(seed, before + 20, rho) - 5 * (np.arange(before + 20) >= before))
        step = _follow(rewards, 8, 1, SPREAD)[0]
        delays.append(step - before if step and step > before else np.inf)
    return delays


def _steps_to_be_sure(seed: int, rho: float, share: float) -> float:
    """Of 200 steps of 4 groups, whose chance of a tie drifts. The mark is 0.8."""
    drift = autocorrelated(seed, 200, rho)[:, None] / 2
    ties = drift + np.random.default_rng(seed + 1).normal(size=(200, 4)) * 0.75**0.5 < ndtri(share)
    series = Series()
    for step, tied in enumerate(ties.mean(axis=1).tolist(), 1):
        series.add(step, tied, 4)
        if is_surely_above(series, 0.8):
            return step
    return np.inf


def measure() -> Iterator[dict[str, Any]]:
    seeds = range(FIRST_SEED, FIRST_SEED + 4 * RUNS, 2)
    for rho in RHOS:
        collapses, ever, at_the_end = np.array([[bool(each) for each in run] for run in _flat(rho)]).T
        delays = {before: np.array(_delays(rho, before)) for before in (30, 100)}
        ramps = (0.4 + NOISE * (autocorrelated(seed, 100, rho) + np.linspace(0, 5, 100)) for seed in seeds)
        shares = {share: np.array([_steps_to_be_sure(seed, rho, share) for seed in seeds]) for share in (0.75, 0.97)}
        yield {
            "rho": rho,
            "flat_runs": len(collapses),
            "collapse": dict(zip(map(str, FLAT), collapses.reshape(RUNS, -1).sum(axis=0).tolist(), strict=True)),
            "healthy": int(at_the_end.sum()),
            "ever_learning": int(ever.sum()),
            "falls_found_in_10_steps": {before: float((each <= 10).mean()) for before, each in delays.items()},
            "median_delay": float(np.median(delays[100])),
            "rises_found": float(np.mean([_follow(ramp, 8, 1, SPREAD)[2] for ramp in ramps])),
            "share_false_alarms": float(np.isfinite(shares[0.75]).mean()),
            "share_median_delay": float(np.median(shares[0.97])),
        }
