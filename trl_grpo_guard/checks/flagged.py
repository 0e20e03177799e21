"""Faults that show in single rollouts: a table of them, and the one check that reads it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..monitor import keys
from ..monitor.catalogue import link_of
from ..monitor.history import History
from ..monitor.records import Evidence, RunFacts, StepRecord
from ..monitor.rollouts import Rollouts
from .base import BuiltinCheck, Outcome, Passed, finding_for

_IMPROBABLE = math.log(0.01)


class Window(NamedTuple):
    """For a flag that a sound run also gets now and then. It counts the latest groups that are flagged as a whole."""

    series: str
    groups: int
    fewest: int  # The finding takes so many of them,
    share: float  # and this share.
    clears_at: float  # a share too


@dataclass(frozen=True)
class Flag:
    """One kind of faulty rollout. With no `window`, a single one is proof.

    Attributes:
        find: Returns (groups, rollouts), above 0 where a rollout is flagged, or `None` where it cannot tell. With a
            third axis, each reward function gets a finding of its own.
        samples: How many flagged rollouts the finding quotes.
        clears: Whether a batch with none says that the fault is gone.
    """

    key: str
    code: str
    find: Callable[[RunFacts, Rollouts], np.ndarray | None]
    needs: Evidence = Evidence.MODEL
    samples: int = 0
    clears: bool = True
    window: Window | None = None


def _padding(run: RunFacts, rollouts: Rollouts) -> np.ndarray | None:
    return rollouts.tokens.padding if rollouts.tokens else None


def _double_bos(run: RunFacts, rollouts: Rollouts) -> np.ndarray | None:
    return rollouts.tokens.double_bos if rollouts.tokens else None


def _too_long(run: RunFacts, rollouts: Rollouts) -> np.ndarray | None:
    if rollouts.tokens is None or run.context_length is None:
        return None
    return rollouts.tokens.prompt_length >= run.context_length


def _mixed_prompts(run: RunFacts, rollouts: Rollouts) -> np.ndarray:
    """Rollouts whose prompt is not that of the first in their group, and that first one."""
    differs = np.abs(rollouts.prompt_hashes - rollouts.prompt_hashes[:, :1]) > 0
    differs[:, 0] = differs.any(axis=1)
    return differs


def _improbable_copies(run: RunFacts, rollouts: Rollouts) -> np.ndarray | None:
    """Groups with more copies of one completion than its log-prob allows."""
    if rollouts.tokens is None:
        return None
    flags = np.zeros(rollouts.total.shape, bool)
    groups = zip(rollouts.completion_hashes.tolist(), rollouts.tokens.logp.tolist(), strict=True)
    for group, (hashes, logps) in enumerate(groups):
        commonest, copies = Counter(hashes).most_common(1)[0]
        # The chance that any `copies` of the rollouts all equal one that has this probability.
        log_chance = math.log(math.comb(len(hashes), copies)) + (copies - 1) * logps[hashes.index(commonest)]
        if copies > 1 and log_chance < _IMPROBABLE:
            flags[group] = True
    return flags


def _of_another_row(run: RunFacts, rollouts: Rollouts) -> np.ndarray | None:
    return rollouts.tokens.of_another_row if rollouts.tokens and run.sampler == "rollout_func" else None


def _non_finite(run: RunFacts, rollouts: Rollouts) -> np.ndarray:
    return rollouts.non_finite


def _none_counted_as_zero(run: RunFacts, rollouts: Rollouts) -> np.ndarray | None:
    """In a sum of rewards, None counts as 0. Over a whole group that cancels out; over a part it ranks the rollouts."""
    if run.objective.multi_objective_aggregation != "sum_then_normalize":
        return None
    missing = np.isnan(rollouts.rewards)
    if not missing.any():
        return missing
    counted_as_zero = missing & ~rollouts.non_finite & np.isfinite(rollouts.total)[..., None]
    others_scored = (np.nan_to_num(rollouts.rewards) != 0).any(axis=1, keepdims=True)
    return counted_as_zero & others_scored & (np.asarray(run.reward_weights) != 0)


_COPIES = Window(keys.IMPROBABLE_COPIES, groups=8, fewest=4, share=0.3, clears_at=0.1)
_WRONG_ROWS = Window(keys.WRONG_ROWS, groups=4, fewest=2, share=0.4, clears_at=0.0)
FLAGS = (
    Flag("trained_padding", "mask.padding", _padding),
    Flag("double_bos", "prompt.double_bos", _double_bos, samples=1),
    Flag("prompt_length", "prompt.too_long", _too_long, clears=False),
    Flag("mixed_prompts", "group.mixed_prompts", _mixed_prompts, Evidence.ROLLOUTS, samples=2),
    Flag("duplicates", "group.duplicates", _improbable_copies, samples=1, window=_COPIES),
    Flag("wrong_rows", "group.wrong_rows", _of_another_row, samples=1, window=_WRONG_ROWS),
    Flag("non_finite_reward", "reward.non_finite", _non_finite, Evidence.ROLLOUTS, samples=2),
    Flag("partial_none", "reward.partial_none", _none_counted_as_zero, samples=2),
)


def measure_flagged_groups(history: History, record: StepRecord) -> None:
    for flag in FLAGS:
        if flag.window and record.rollouts is not None:
            flags = flag.find(record.run, record.rollouts)
            if flags is not None:
                history.add(flag.window.series, np.count_nonzero(flags.all(axis=1)) / len(flags))


def check_flag(flag: Flag, history: History) -> Iterator[Outcome]:
    rollouts = history.latest.rollouts
    if rollouts is None:
        return
    window = flag.window
    latest = None
    if window:
        latest = history[window.series].recent(weight=window.groups)
        if latest.weight < window.groups and not history.final:
            return
        if round(latest.total) < max(window.fewest, window.share * latest.weight):
            if latest.mean <= window.clears_at:
                yield Passed()
            return
    flags = flag.find(history.facts, rollouts)
    if flags is None:
        return
    if not (window or flags.any()):
        if flag.clears:
            yield Passed()
        return
    subjects = history.facts.reward_names if flags.ndim == 3 else [""]
    for subject, flagged in zip(subjects, np.moveaxis(np.atleast_3d(flags), 2, 0), strict=False):
        if window or flagged.any():
            yield finding_for(
                history,
                flag.code,
                evidence={"samples": rollouts.samples_where(flagged > 0, flag.samples)} if flag.samples else {},
                subject=subject,
                flagged=f"{np.count_nonzero(flagged):,} of {rollouts.present.sum():,} rollouts",
                latest=latest,
            )


CHECKS = [BuiltinCheck(partial(check_flag, flag), flag.key, link_of(flag.code), flag.needs) for flag in FLAGS]
