"""Every built-in measurement and check, collected from the files of this package."""

from . import (
    answers,
    flagged,
    gradients,
    hacking,
    measurements,
    path,
    progress,
    rewards,
    sampler,
    signal,
    swap,
    tokens,
    updates,
)
from .base import BuiltinCheck

_LINKS = (rewards, gradients, answers, progress, path, tokens, sampler, signal, updates, swap, hacking)
# What `measurements` adds to the history is read by the others, so it comes first.
_MODULES = (measurements, flagged, *_LINKS)
_MEMBERS = [member for module in _MODULES for member in vars(module).items()]

# Each takes the history and a step's record, adds to the history, and may return metrics to log.
MEASUREMENTS = [function for name, function in _MEMBERS if name.startswith("measure_")]
CHECKS = {each.key: each for each in flagged.CHECKS} | {
    each.key: each for _, each in _MEMBERS if isinstance(each, BuiltinCheck)
}
