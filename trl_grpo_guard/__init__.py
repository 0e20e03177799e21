"""A drop-in `GRPOTrainer` that finds silent failures and names their cause.

The names in `__all__`, and those of `trl_grpo_guard.rewards`, are the public interface. The rest is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapters.callback import GuardCallback
    from .adapters.grpo.trainer import GuardedGRPOTrainer
    from .adapters.logs.run import read_run
    from .adapters.logs.runs import read_runs
    from .audit.tokens import RatioAudit, audit_ratio
    from .config import GuardedGRPOConfig
    from .core.checks import Check
    from .core.findings import Finding
    from .core.records import StepRecord
    from .engine.watch import Watch
    from .objective.steps import steps_by_delimiter, steps_by_turn
    from .routing.stages import hint_stages

__all__ = [
    "Check",
    "Finding",
    "GuardCallback",
    "GuardedGRPOConfig",
    "GuardedGRPOTrainer",
    "RatioAudit",
    "StepRecord",
    "Watch",
    "audit_ratio",
    "hint_stages",
    "read_run",
    "read_runs",
    "steps_by_delimiter",
    "steps_by_turn",
]

_MODULES = {
    "Check": "core.checks",
    "Finding": "core.findings",
    "GuardCallback": "adapters.callback",
    "GuardedGRPOConfig": "config",
    "GuardedGRPOTrainer": "adapters.grpo.trainer",
    "RatioAudit": "audit.tokens",
    "StepRecord": "core.records",
    "Watch": "engine.watch",
    "audit_ratio": "audit.tokens",
    "hint_stages": "routing.stages",
    "read_run": "adapters.logs.run",
    "read_runs": "adapters.logs.runs",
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
