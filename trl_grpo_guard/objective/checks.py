"""Findings about the choice of objective."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..core.checks import Check, Outcome, Passed
from ..core.facts import Evidence
from ..core.findings import Finding
from ..core.records import StepRecord
from .length_bins import LENGTH_BINS, kept_by_half

_CLIPPING_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")


class RatioLevel(Check):
    """Says once when the level can have no effect, or when the clip range was made for another level."""

    link = "updates"
    needs = Evidence.MODEL

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        args, level = record.run.objective, record.run.objective.importance_sampling_level
        if not args.reuses_batches:
            if level != "token":
                yield Finding(
                    "objective.no_effect",
                    "info",
                    record.step,
                    f"importance_sampling_level={level!r} changes nothing in this run.",
                    {"summary": "each batch gets one update, so every ratio is exactly 1 at every level."},
                    "reuse batches: set num_iterations above 1, or steps_per_generation above "
                    "gradient_accumulation_steps.",
                )
        elif args.loss_type in _CLIPPING_LOSSES and (args.epsilon < 0.01 if level == "token" else args.epsilon >= 0.1):
            effect = "clips almost every token" if level == "token" else "will hardly ever clip"
            yield Finding(
                "objective.clip_range",
                "info",
                record.step,
                f"epsilon={args.epsilon:g} {effect} with importance_sampling_level={level!r}.",
                {"summary": "a mean over many tokens stays far closer to 1 than one token's ratio does."},
                "the usual range is 0.2 for tokens, and epsilon=3e-4 with epsilon_high=4e-4 for long sequences. "
                "Choose by guard/policy/*/spread.",
            )


@dataclass
class BetaBound(Check):
    link = "updates"
    needs = Evidence.MODEL
    steps_at_bound: int = 0

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        settings, kl = record.run.settings, record.loss and record.loss.kl
        if not settings.adaptive_beta or not kl:
            return
        stuck = kl.beta >= settings.beta_max and kl.value > 1.5 * settings.kl_target
        self.steps_at_bound = self.steps_at_bound + 1 if stuck else 0
        if kl.beta < settings.beta_max:
            yield Passed()
        elif self.steps_at_bound >= 3 or (stuck and record.final):
            yield Finding(
                "kl.beta_saturated",
                "warning",
                record.step,
                "The adaptive beta sits at its upper bound, and the KL is still above its target.",
                {"summary": f"KL is {kl.value:.3g} against {settings.kl_target:g}, at beta_max={settings.beta_max:g}."},
                "lower learning_rate, or raise beta_max or kl_target.",
            )


@dataclass
class Starvation(Check):
    """A sequence weight is a product over tokens, so the longer a completion, the nearer to 0 it tends to be."""

    link = "sampler"
    needs = Evidence.MODEL
    rows: list[float] = field(default_factory=lambda: [0.0] * LENGTH_BINS)
    kept: list[float] = field(default_factory=lambda: [0.0] * LENGTH_BINS)

    def __call__(self, record: StepRecord) -> Iterator[Outcome]:
        run = record.run
        mode = run.settings.sampler_correction or run.objective.vllm_importance_sampling_mode
        if record.loss is None or record.loss.correction is None or not mode.startswith("sequence"):
            return
        rows = np.add(self.rows, record.loss.correction[0])
        kept = np.add(self.kept, np.nan_to_num(record.loss.correction[1]))
        self.rows, self.kept = rows.tolist(), kept.tolist()
        if rows.sum() < (16 if record.final else 64):
            return
        self.rows, self.kept = [0.0] * LENGTH_BINS, [0.0] * LENGTH_BINS
        short, long = kept_by_half(rows, kept)
        if long >= 0.25 and long >= 0.5 * short:
            yield Passed()
            return
        setting = "sampler_correction" if run.settings.sampler_correction else "vllm_importance_sampling_mode"
        yield Finding(
            "correction.starved",
            "warning",
            record.step,
            f"Sequence weights ({mode}) leave long completions little say in the update.",
            {
                "summary": f"the longer half keeps a mean weight of {long:.2f}, the shorter half {short:.2f}.",
                "kept_short": short,
                "kept_long": long,
            },
            f"set {setting}='token_truncate', or close the gap between sampler and trainer.",
        )
