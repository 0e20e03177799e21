"""A drop-in `GRPOTrainer` that finds silent failures and names their cause.

The names in `__all__`, and those of `trl_grpo_guard.rewards`, are the public interface. The rest is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .audit.tokens import RatioAudit, audit_ratio
    from .checks import Check
    from .config import GuardedGRPOConfig
    from .findings import Finding
    from .objective.steps import steps_by_delimiter, steps_by_turn
    from .records import StepRecord
    from .routing.stages import hint_stages
    from .trainer.guarded import GuardedGRPOTrainer

__all__ = [
    "Check",
    "Finding",
    "GuardedGRPOConfig",
    "GuardedGRPOTrainer",
    "RatioAudit",
    "StepRecord",
    "audit_ratio",
    "hint_stages",
    "steps_by_delimiter",
    "steps_by_turn",
]

_MODULES = {
    "Check": "checks",
    "Finding": "findings",
    "GuardedGRPOConfig": "config",
    "GuardedGRPOTrainer": "trainer.guarded",
    "RatioAudit": "audit.tokens",
    "StepRecord": "records",
    "audit_ratio": "audit.tokens",
    "hint_stages": "routing.stages",
    "steps_by_delimiter": "objective.steps",
    "steps_by_turn": "objective.steps",
}


def __getattr__(name: str) -> Any:
    # Importing TRL takes seconds, which `grpo-guard --help` and `grpo-guard report` should not pay.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
