"""A drop-in `GRPOTrainer` that finds silent failures and names their cause.

The names in `__all__`, and those of `trl_grpo_guard.rewards`, are the public interface. The rest is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checks.base import Check
    from .config import GuardedGRPOConfig
    from .monitor.findings import Finding
    from .monitor.records import StepRecord
    from .monitor.watch import Watch
    from .objective.advantages import steps_by_delimiter, steps_by_turn
    from .ratio.logps import RatioAudit, audit_ratio
    from .routing.stages import hint_stages
    from .runs.run import read_run, read_runs
    from .trainer.callback import GuardCallback
    from .trainer.trainer import GuardedGRPOTrainer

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
    "Check": "checks.base",
    "Finding": "monitor.findings",
    "GuardCallback": "trainer.callback",
    "GuardedGRPOConfig": "config",
    "GuardedGRPOTrainer": "trainer.trainer",
    "RatioAudit": "ratio.logps",
    "StepRecord": "monitor.records",
    "Watch": "monitor.watch",
    "audit_ratio": "ratio.logps",
    "hint_stages": "routing.stages",
    "read_run": "runs.run",
    "read_runs": "runs.run",
    "steps_by_delimiter": "objective.advantages",
    "steps_by_turn": "objective.advantages",
}


def __getattr__(name: str) -> Any:
    # Importing TRL takes seconds, which `grpo-guard --help` and `grpo-guard report` should not pay.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
