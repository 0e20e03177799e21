"""Which findings follow from which, so that several of them tell one story."""

from collections.abc import Collection
from dataclasses import replace

from .catalogue import CODES_BY_LINK
from .findings import Finding

_NO_SIGNAL = ("signal.weak", "path.none", "path.blocked", "reward.constant")
_BROKEN_POLICY = (
    "completion.truncated",
    "completion.degenerate",
    "entropy.collapse",
    "entropy.explosion",
    "kl.drift",
    "kl.spike",
)
_WRONG_GRADIENT = (
    "ratio.stale_sampler",
    "ratio.token_shift",
    "ratio.context",
    "ratio.unexplained",
    "ratio.dropout",
    "ratio.padding",
    "mask.foreign_tokens",
    "mask.padding",
    "group.mixed_prompts",
    "group.wrong_rows",
    "reward.inconsistent",
    "reference.mismatch",
    "policy.off_policy",
    "update.non_finite",
    "update.interference",
    "update.overshoot",
    "entropy.explosion",
    "hacking.shadow_gap",
    "hacking.behavior_drift",
    "reward.gameable",
)
_DIRECT_EFFECTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_WRONG_GRADIENT, ("progress.collapse",)),
    **dict.fromkeys(("completion.truncated", "completion.degenerate", "entropy.collapse"), _NO_SIGNAL),
    **dict.fromkeys(("reward.unscored", "reward.hidden_tokens", "group.duplicates", "tool.unused"), _NO_SIGNAL),
    **dict.fromkeys(("routing.scale", "ratio.logits_processor"), _NO_SIGNAL),
    "prompt.too_long": (*_NO_SIGNAL, "completion.truncated", "completion.degenerate"),
    "progress.collapse": (*_NO_SIGNAL, *_BROKEN_POLICY, "tool.unused", "kl.beta_saturated", "update.no_gradient"),
    "reward.outage": ("progress.collapse", "reward.unscored", "reward.inconsistent", "hacking.behavior_drift"),
    "tool.failing": ("progress.collapse", "reward.outage"),
    "mask.eos": ("progress.collapse", "completion.truncated"),
    "mask.empty": ("update.no_gradient", "completion.truncated"),
    "correction.starved": ("update.no_gradient", "progress.slow"),
    "update.no_effect": ("progress.slow",),
    **dict.fromkeys(("progress.slow", "progress.no_direction"), ("progress.stalled",)),
    "reward.rejects_solution": (*_NO_SIGNAL, "reward.gameable"),
    "path.none": ("signal.weak", "path.blocked"),
    **dict.fromkeys(("signal.weak", "path.blocked", "reward.saturated"), ("routing.idle",)),
}
# Whatever is wrong with the training itself can keep the reward from rising.
_MAY_STALL = {code for link, codes in CODES_BY_LINK.items() if link not in ("guard", "progress") for code in codes}
# By code and subject: the codes that fool its check, or say the same and more. One fault gets one name.
_HIDDEN_BY: dict[tuple[str, str], tuple[str, ...]] = {
    ("kl.drift", ""): ("ratio.dropout", "reference.mismatch"),
    ("kl.spike", ""): ("ratio.dropout",),
    ("policy.off_policy", ""): ("ratio.dropout",),
    ("group.duplicates", ""): (
        "ratio.temperature",
        "ratio.truncated_sampling",
        "ratio.logits_processor",
        "ratio.token_shift",
    ),
    ("progress.collapse", "shadow"): ("hacking.shadow_gap",),
}
# Their own advice is for when no cause is known.
_SYMPTOMS = ("progress.collapse", "progress.stalled", "progress.no_direction", "signal.weak")


def in_light_of(finding: Finding, others: Collection[Finding]) -> Finding | None:
    """A finding as it is told beside the others that are open, or `None` if one of them hides it."""
    if any(other.code in _HIDDEN_BY.get((finding.code, finding.subject), ()) for other in others):
        return None
    if finding.code not in _SYMPTOMS:
        return finding
    cause = _cause_of(finding.code, {other.code for other in others if other.is_problem} - {"path.none"})
    if cause is None:
        return finding
    fix = f"this likely follows from {cause}, so mend that first."
    if checkpoint := finding.evidence.get("last_good_checkpoint"):
        fix += f" Then resume from {checkpoint}."
    return replace(finding, fix=fix)


def effects_of(code: str, among: Collection[str]) -> list[str]:
    """Those of the codes that `code` can account for, by itself or through others."""
    reached: set[str] = set()
    waiting = [code]
    while waiting:
        new = set(_DIRECT_EFFECTS.get(waiting.pop(), ())) - reached
        reached |= new
        waiting += new
    if code in _MAY_STALL or code == "progress.collapse":
        reached |= {"progress.stalled", "progress.no_direction"}
    return [other for other in dict.fromkeys(among) if other in reached and other != code]


def _cause_of(code: str, among: Collection[str]) -> str | None:
    """Of the codes that can account for `code`, the one that accounts for the most of the rest."""
    causes = [other for other in sorted(among) if effects_of(other, [code])]
    return max(causes, key=lambda cause: len(effects_of(cause, causes)), default=None)
