"""Checks that a group is what it should be: independent rollouts of its own row, which the model can read."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..monitor.rollouts import Rollouts
from .base import Outcome, Passed, check

_GROUPS = 8
_IMPROBABLE = math.log(0.01)


def measure(history: History, record: StepRecord) -> None:
    if (rollouts := record.rollouts) is not None and rollouts.tokens is not None:
        history.add("improbable copies", sum(_has_improbable_copies(rollouts)) / len(rollouts.routes))
        if record.run.sampler == "rollout_func":
            history.add("wrong rows", float(rollouts.tokens.of_another_row.min(axis=1).mean()))


@check("signal", Evidence.MODEL)
def duplicates(history: History) -> Iterator[Outcome]:
    latest, rollouts = history["improbable copies"].recent(weight=_GROUPS), history.latest.rollouts
    if rollouts is None or (latest.weight < _GROUPS and not history.final):
        return
    if round(latest.total) >= max(3, 0.3 * latest.weight):
        flagged = _has_improbable_copies(rollouts)
        yield Finding(
            "group.duplicates",
            "warning",
            history.step,
            "Groups hold copies of one completion, far more than sampling would give.",
            {
                "summary": f"in {latest.total:.0f} of {latest.weight:.0f} groups, the sampler's own log-probs give "
                "the copies a chance under 1%.",
                "samples": [rollouts.sample(flagged.index(True))] if any(flagged) else [],
            },
            "give each request a seed of its own or none, and switch off any cache of responses. If they are decoded "
            "greedily, sample them.",
        )
    elif latest.mean <= 0.1:
        yield Passed()


@check("signal", Evidence.MODEL)
def wrong_rows(history: History) -> Iterator[Outcome]:
    latest, rollouts = history["wrong rows"].recent(weight=_GROUPS / 2), history.latest.rollouts
    if rollouts is None or rollouts.tokens is None or (latest.weight < _GROUPS / 2 and not history.final):
        return
    if round(latest.total) >= max(2, 0.4 * latest.weight):
        yield Finding(
            "group.wrong_rows",
            "error",
            history.step,
            "rollout_func returns rollouts in the place of other rows, so they are graded by the wrong answer.",
            {
                "summary": f"in {latest.total:.0f} of {latest.weight:.0f} groups, prompt_ids hold another row's prompt "
                "and not their own.",
                "samples": rollouts.samples_where(rollouts.tokens.of_another_row > 0, most=1),
            },
            "return the rollouts in the order of the prompts given, whatever order they finish in.",
        )
    elif latest.mean == 0:
        yield Passed()


@check("tokens", Evidence.MODEL)
def prompt_length(history: History) -> Iterator[Outcome]:
    rollouts, context = history.latest.rollouts, history.facts.context_length
    if rollouts is None or rollouts.tokens is None or context is None:
        return
    # It is never cleared: a batch with no such prompt says nothing of the next.
    if (too_long := rollouts.tokens.prompt_length >= context).any():
        yield Finding(
            "prompt.too_long",
            "warning",
            history.step,
            f"Prompts are longer than the model's context of {context:,} tokens, so it cannot read them.",
            {
                "summary": f"{np.mean(too_long):.0%} of this batch's are, with up to "
                f"{rollouts.tokens.prompt_length.max():,.0f} tokens.",
            },
            "filter or shorten them in the dataset, as TRL does not cut prompts.",
        )


def _has_improbable_copies(rollouts: Rollouts) -> list[bool]:
    assert rollouts.tokens is not None
    flagged = []
    for hashes, logps in zip(rollouts.completion_hashes.tolist(), rollouts.tokens.logp.tolist(), strict=True):
        commonest, copies = Counter(hashes).most_common(1)[0]
        # The chance that any `copies` of the rollouts all equal one that has this probability.
        chance = math.log(math.comb(len(hashes), copies)) + (copies - 1) * logps[hashes.index(commonest)]
        flagged.append(copies > 1 and chance < _IMPROBABLE)
    return flagged
