"""`Series` and the three tests. Their error rates are measured by `benchmarks.verdict stats`."""

import math

import numpy as np
import pytest

from tests.support.noise import autocorrelated, series_of
from trl_grpo_guard.stats import Series, Stretch, find_fall, find_trend, is_surely_above

UNITS = [(1, 0), (1e-3, 7), (1e4, -5e4)]


def test_a_stretch_is_a_weighted_mean_and_what_is_not_a_number_is_left_out():
    series = Series()
    for step, value, weight in [(10, 1.0, 1), (20, math.nan, 1), (30, 4.0, 2), (40, None, 1), (50, 0.0, 1)]:
        series.add(step, value, weight, steps=10)
    assert series.between(0) == Stretch(mean=2.25, weight=4, since=1, steps=50, points=3)
    assert series.recent(weight=2) == Stretch(mean=8 / 3, weight=3, since=11, steps=40, points=2)
    assert series.streak(lambda value: value < 1) == Stretch(mean=0, weight=1, since=31, steps=20, points=1)
    assert math.isnan(Series().recent(5).mean)


def test_a_long_series_is_bounded_and_keeps_its_sums_and_its_latest_points():
    series = series_of(range(20_000))
    assert len(series) <= 384 and series.count == 20_000
    assert series.between(0).mean == pytest.approx(9999.5)
    assert series.tail(96) == list(range(19_904, 20_000))
    assert Series.from_state(series.state_dict()).between(500) == series.between(500)
    assert set(series_of([0.1] * 2000).values) == {0.1}


@pytest.mark.parametrize(("factor", "offset"), UNITS)
@pytest.mark.parametrize("rho", [0, 0.5, 0.9])
def test_a_fall_of_five_noise_widths_is_found_with_its_start_and_size(rho, factor, offset):
    values = autocorrelated(1, 110, rho) - 5 * (np.arange(110) >= 100)
    fall = find_fall(series_of(factor * values + offset), least=factor)
    assert fall.is_sure and fall.since == 101 and 3.5 < fall.size / factor < 6.5


def test_a_fall_that_is_over_is_none():
    values = autocorrelated(0, 120, 0) - 8 * ((np.arange(120) > 80) & (np.arange(120) < 100))
    assert find_fall(series_of(values), least=3) is None


def test_a_run_of_bad_luck_in_coin_flips_is_no_fall_though_it_would_be_in_means_of_many():
    values = np.r_[np.tile([1, 1, 1, 0], 20), [1] * 12, [0] * 8]
    assert not find_fall(series_of(values), least=0.3).is_sure
    assert find_fall(series_of(values, weight=16), least=0.3).is_sure


@pytest.mark.parametrize("every", [1, 20])
def test_noise_with_a_memory_is_seldom_a_trend_or_a_fall(every):
    runs = [autocorrelated(seed, 60 * every, 0.9).reshape(-1, every).mean(axis=1) for seed in range(100)]
    runs = [series_of(values, 8, every) for values in runs]
    assert sum(find_trend(series).is_rising for series in runs) <= 3
    assert not any((fall := find_fall(series)) and fall.is_sure for series in runs)


@pytest.mark.parametrize(("factor", "offset"), UNITS)
def test_a_trend_has_its_ends_and_its_interval(factor, offset):
    values = np.minimum(np.arange(200) / 100, 1) + 0.1 * autocorrelated(0, 200, 0)
    trend = find_trend(series_of(factor * values + offset))
    assert trend.is_rising and not trend.rules_out(1e9)
    assert [(end - offset) / factor for end in (trend.before, trend.after)] == pytest.approx([0.1, 1], abs=0.1)
    assert 80 < trend.arrived < 105
    assert find_trend(series_of(-factor * values)).is_falling


def test_level_takes_enough_data_to_rule_a_rise_out():
    short, long = (find_trend(series_of(autocorrelated(0, steps, 0))) for steps in (20, 2000))
    assert (short.is_rising, short.rules_out(0.5), long.rules_out(0.5)) == (False, False, True)
    assert long.interval[0] < 0 < long.interval[1]


@pytest.mark.parametrize(("trials", "is_sure"), [(28, False), (29, True)])
def test_an_unbroken_run_of_hits(trials, is_sure):
    """The mixture is (1 − 0.8ⁿ⁺¹) / (0.2 (n + 1) 0.8ⁿ), which passes 100 at n = 29."""
    assert is_surely_above(series_of([1] * trials), 0.8) == is_sure


def test_trials_that_hang_together_count_as_fewer():
    in_order, mixed = np.tile([0] * 8 + [1] * 24, 2), np.tile([0, 1, 1, 1], 16)
    sure = [is_surely_above(series_of(np.r_[earlier, [1] * 32]), 0.8, after=64) for earlier in (in_order, mixed)]
    assert sure == [False, True]
