"""What the guard tells the user: a cause, its evidence and its fix."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from .storage import to_plain

Severity = Literal["info", "warning", "error"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")

# Evidence under these keys quotes prompts or completions, so it leaves the machine only with `log_completions`.
TEXT_EVIDENCE = ("samples", "worst_tokens", "traceback")

# Every built-in code, under its link in the chain of diagnosis. A fault in an early link explains later ones.
CODES_BY_LINK: dict[str, tuple[str, ...]] = {
    "path": ("path.none", "path.blocked", "routing.scale"),
    "signal": (
        "signal.weak",
        "signal.noise_amplified",
        "group.mixed_prompts",
        "reward.non_finite",
        "reward.partial_none",
        "reward.constant",
    ),
    "tokens": ("mask.empty", "mask.foreign_tokens", "mask.padding", "prompt.double_bos"),
    "sampler": (
        "ratio.dropout",
        "ratio.padding",
        "ratio.temperature",
        "ratio.truncated_sampling",
        "ratio.logits_processor",
        "ratio.stale_sampler",
        "ratio.token_shift",
        "ratio.unexplained",
        "ratio.precision",
        "correction.starved",
    ),
    "reference": ("reference.mismatch",),
    "updates": (
        "update.non_finite",
        "update.no_effect",
        "policy.off_policy",
        "ratio.reused_batch",
        "objective.no_effect",
        "objective.clip_range",
        "kl.spike",
        "kl.drift",
        "kl.beta_saturated",
        "entropy.collapse",
    ),
    "hacking": ("hacking.shadow_gap", "hacking.shadow_overlap", "hacking.behavior_drift", "hacking.length_drift"),
    "guard": ("guard.internal_error", "guard.write_failed", "guard.stopped", "checkpoint.damaged"),
}
CODES = tuple(code for codes in CODES_BY_LINK.values() for code in codes)


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run, or worth knowing about it.

    Attributes:
        code: A stable name such as `ratio.temperature`.
        severity: `"error"` when the run can learn nothing or the wrong thing, `"warning"`, or `"info"`.
        step: The optimizer step, counted from 1 as in the logs.
        message: What happened.
        evidence: The measurements. `evidence["summary"]` says them in a sentence.
        fix: What to change.
        subject: Tells apart findings of one code, such as those of two reward functions.
        magnitude: How bad it is. A finding that is still open repeats once this has doubled.
    """

    code: str
    severity: Severity
    step: int
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)
    fix: str = ""
    subject: str = ""
    magnitude: float | None = None

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise ValueError(f"A finding's severity is one of {SEVERITIES}, not {self.severity!r}.")
        evidence = {"summary": self.evidence} if isinstance(self.evidence, str) else self.evidence
        object.__setattr__(self, "evidence", to_plain(evidence))

    @property
    def is_problem(self) -> bool:
        return self.severity != "info"

    @property
    def summary(self) -> str:
        """The evidence in one line, quoting no prompt or completion."""
        evidence = self.without_text().evidence
        return str(evidence.get("summary") or ", ".join(f"{key}={value}" for key, value in evidence.items()))

    def without_text(self) -> "Finding":
        return replace(self, evidence={k: v for k, v in self.evidence.items() if k not in TEXT_EVIDENCE})

    def to_dict(self) -> dict[str, Any]:
        return to_plain(asdict(self))

    def __str__(self) -> str:
        lines = [f"[{self.severity}] {self.code} at step {self.step}", self.message]
        if self.summary:
            lines.append(f"Evidence: {self.summary}")
        if self.fix:
            lines.append(f"Fix: {self.fix}")
        return "\n".join(lines)
