"""Every built-in measurement and check."""

from collections.abc import Callable

from ..audit import batch_checks, group_checks, ratio_checks, reward_checks, scoring_checks, update_checks
from ..core.checks import BuiltinCheck
from ..core.history import History
from ..core.records import StepRecord
from ..health import (
    answers,
    completions,
    degeneration,
    entropy,
    hacking,
    learning,
    measurements,
    meter,
    outage,
    path,
    progress,
    rows,
    shadow_gap,
    signal,
    solved,
    stability,
    swap,
    tools,
)
from ..objective import checks as objective_checks
from ..routing import checks as routing_checks

# Each may have a function `measure`, and any number of checks. A measurement may read those of the first two.
_MODULES = (
    measurements,
    solved,
    meter,
    outage,
    progress,
    learning,
    tools,
    batch_checks,
    completions,
    degeneration,
    ratio_checks,
    group_checks,
    reward_checks,
    scoring_checks,
    entropy,
    signal,
    rows,
    path,
    routing_checks,
    update_checks,
    objective_checks,
    stability,
    swap,
    shadow_gap,
    answers,
    hacking,
)

MEASUREMENTS: list[Callable[[History, StepRecord], None]] = [
    module.measure for module in _MODULES if hasattr(module, "measure")
]
# By the names under which their open findings are stored.
CHECKS = {each.name: each for module in _MODULES for each in vars(module).values() if isinstance(each, BuiltinCheck)}
