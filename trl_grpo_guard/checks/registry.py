"""Every built-in measurement and check."""

from collections.abc import Callable

from ..monitor.history import History
from ..monitor.records import StepRecord
from . import (
    answers,
    batch_checks,
    completions,
    degeneration,
    entropy,
    group_checks,
    hacking,
    learning,
    measurements,
    meter,
    outage,
    path,
    progress,
    ratio_checks,
    reward_checks,
    rows,
    scoring_checks,
    shadow_gap,
    signal,
    solved,
    stability,
    swap,
    tools,
    update_checks,
)
from . import objective as objective_checks
from . import routing as routing_checks
from .base import BuiltinCheck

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
