"""Checks that a group is what it should be: independent rollouts of its own row, which the model can read."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord

_GROUPS = 8
_IMPROBABLE = math.log(0.01)
# These make the sampler surer than the log-probs that it may report.
_SHARPENING = {"ratio.temperature", "ratio.truncated_sampling", "ratio.logits_processor", "ratio.token_shift"}


@dataclass
class Duplicates(Check):
    link = "signal"
    needs = Evidence.MODEL
    groups: int = 0  # since the last look
    improbable: int = 0

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (rollouts := record.rollouts) is None or rollouts.tokens is None or record.open_codes & _SHARPENING:
            return
        flagged = []
        for hashes, logps in zip(rollouts.completion_hashes.tolist(), rollouts.tokens.logp.tolist(), strict=True):
            commonest, copies = Counter(hashes).most_common(1)[0]
            # The chance that any `copies` of the rollouts all equal one that has this probability.
            chance = math.log(math.comb(len(hashes), copies)) + (copies - 1) * logps[hashes.index(commonest)]
            flagged.append(copies > 1 and chance < _IMPROBABLE)
        self.groups, self.improbable = self.groups + len(flagged), self.improbable + sum(flagged)
        if self.groups < _GROUPS and not record.final:
            return
        if self.improbable >= max(3, 0.3 * self.groups):
            yield Finding(
                "group.duplicates",
                "warning",
                record.step,
                "Groups hold copies of one completion, far more than sampling would give.",
                {
                    "summary": f"in {self.improbable} of {self.groups} groups, the sampler's own log-probs give the "
                    "copies a chance under 1%.",
                    "samples": [rollouts.sample(flagged.index(True))] if any(flagged) else [],
                },
                "give each request a seed of its own or none, and switch off any cache of responses. If they are "
                "decoded greedily, sample them.",
            )
        elif self.improbable <= 0.1 * self.groups:
            yield Passed()
        self.groups = self.improbable = 0


@dataclass
class WrongRows(Check):
    link = "signal"
    needs = Evidence.MODEL
    groups: int = 0  # since the last look
    wrong: int = 0

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        if (rollouts := record.rollouts) is None or rollouts.tokens is None or record.run.sampler != "rollout_func":
            return
        wrong = rollouts.tokens.of_another_row.min(axis=1)
        self.groups, self.wrong = self.groups + len(wrong), self.wrong + int(wrong.sum())
        if self.groups < 4 and not record.final:
            return
        if self.wrong >= max(2, 0.4 * self.groups):
            yield Finding(
                "group.wrong_rows",
                "error",
                record.step,
                "rollout_func returns rollouts in the place of other rows, so they are graded by the wrong answer.",
                {
                    "summary": f"in {self.wrong} of {self.groups} groups, prompt_ids hold another row's prompt and "
                    "not their own.",
                    "samples": rollouts.samples_where(rollouts.tokens.of_another_row > 0, most=1),
                },
                "return the rollouts in the order of the prompts given, whatever order they finish in.",
            )
        elif not self.wrong:
            yield Passed()
        self.groups = self.wrong = 0


class PromptLength(Check):
    link = "tokens"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        rollouts, context = record.rollouts, record.run.context_length
        if rollouts is None or rollouts.tokens is None or context is None:
            return
        # It is never cleared: a batch with no such prompt says nothing of the next.
        if (too_long := rollouts.tokens.prompt_length >= context).any():
            yield Finding(
                "prompt.too_long",
                "warning",
                record.step,
                f"Prompts are longer than the model's context of {context:,} tokens, so it cannot read them.",
                {
                    "summary": f"{np.mean(too_long):.0%} of this batch's are, with up to "
                    f"{rollouts.tokens.prompt_length.max():,.0f} tokens.",
                },
                "filter or shorten them in the dataset, as TRL does not cut prompts.",
            )
