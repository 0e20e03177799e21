"""Findings about the choice of objective."""

from collections.abc import Iterator

import numpy as np

from ..monitor.findings import Finding
from ..monitor.history import History
from ..monitor.records import Evidence, StepRecord
from ..objective.combinations import level_without_effect
from ..objective.metrics import kept_by_half, kl_target
from .base import Outcome, Passed, check

_CLIPPING_LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "luspo")


def measure(history: History, record: StepRecord) -> None:
    settings, loss = record.run.settings, record.loss
    if settings.adaptive_beta and loss and (kl := loss.kl):
        history.add("beta is stuck", float(kl.beta >= settings.beta_max and kl.value > 1.5 * kl_target(history)))
    if loss and loss.correction is not None and (rows := loss.correction[0].sum()):
        for half, weight in zip(
            ("short", "long"), kept_by_half(loss.correction[0], np.nan_to_num(loss.correction[1])), strict=True
        ):
            history.add(f"weight of {half} rows", weight, rows)


@check("updates", Evidence.MODEL)
def ratio_level(history: History) -> Iterator[Outcome]:
    """Says once when the level can have no effect, or when the clip range was made for another level."""
    args, level = history.facts.objective, history.facts.objective.importance_sampling_level
    is_misfit = args.epsilon < 0.01 if level == "token" else args.epsilon >= 0.1
    if idle_level := level_without_effect(args):
        evidence = {"summary": "each batch gets one update, so every ratio is exactly 1 at every level."}
        yield Finding("objective.no_effect", "info", history.step, idle_level[0], evidence, idle_level[1])
    elif args.reuses_batches and args.loss_type in _CLIPPING_LOSSES and is_misfit:
        effect = "clips almost every token" if level == "token" else "will hardly ever clip"
        yield Finding(
            "objective.clip_range",
            "info",
            history.step,
            f"epsilon={args.epsilon:g} {effect} with importance_sampling_level={level!r}.",
            {"summary": "a mean over many tokens stays far closer to 1 than one token's ratio does."},
            "the usual range is 0.2 for tokens, and epsilon=3e-4 with epsilon_high=4e-4 for long sequences. "
            "Choose by guard/policy/*/spread.",
        )


@check("updates", Evidence.MODEL, looks_back=True)
def beta_bound(history: History) -> Iterator[Outcome]:
    settings, kl = history.facts.settings, history.latest.loss and history.latest.loss.kl
    if not settings.adaptive_beta or not kl:
        return
    if kl.beta < settings.beta_max:
        yield Passed()
    elif history["beta is stuck"].streak(bool).points >= (1 if history.final else 3):
        yield Finding(
            "kl.beta_saturated",
            "warning",
            history.step,
            "The adaptive beta sits at its upper bound, and the KL is still above its target.",
            {"summary": f"KL is {kl.value:.3g} against {kl_target(history):.3g}, at beta_max={settings.beta_max:g}."},
            "lower learning_rate, or raise beta_max or kl_target.",
        )


@check("sampler", Evidence.MODEL)
def starvation(history: History) -> Iterator[Outcome]:
    """A sequence weight is a product over tokens, so the longer a completion, the nearer to 0 it tends to be."""
    run = history.facts
    mode = run.settings.sampler_correction or run.objective.vllm_importance_sampling_mode
    shorter, longer = (history[f"weight of {half} rows"].recent(weight=64) for half in ("short", "long"))
    if not mode.startswith("sequence") or longer.weight < (16 if history.final else 64):
        return
    short, long = shorter.mean, longer.mean
    if long >= 0.25 and long >= 0.5 * short:
        yield Passed()
        return
    setting = "sampler_correction" if run.settings.sampler_correction else "vllm_importance_sampling_mode"
    yield Finding(
        "correction.starved",
        "warning",
        history.step,
        f"Sequence weights ({mode}) leave long completions little say in the update.",
        {
            "summary": f"the longer half keeps a mean weight of {long:.2f}, the shorter half {short:.2f}.",
            "kept_short": short,
            "kept_long": long,
        },
        f"set {setting}='token_truncate', or close the gap between sampler and trainer.",
    )
