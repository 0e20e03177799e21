"""What else moved when a score fell."""

import math
from statistics import median

from ..core.logged import Logged

History = list[list[float | None]]  # for each record: its step, then the values below

_NAMES = ("the learning rate", "the gradient norm", "the KL", "entropy", "the mean length", "the share cut off")
_JUMPS = 3  # These first ones do their harm in a step or two, so their largest value counts.
_RECORDS = 60
_STEPS_BEFORE = 6


def note_moves(history: History, step: int, logged: Logged) -> None:
    values = logged.learning_rate, logged.grad_norm, logged.kl, logged.entropy, logged.length, logged.truncated
    history.append([step, *(value if value is not None and math.isfinite(value) else None for value in values)])
    del history[:-_RECORDS]


def describe_moves(history: History, since: int) -> list[str]:
    """A phrase for each value that moved."""
    earlier = sum(1 for row in history if (row[0] or 0) < since - _STEPS_BEFORE)
    earlier = max(earlier, min(2, len(history) // 3), len(history) // 4 if since < (history[0][0] or 0) else 1)
    phrases = []
    for column, name in enumerate(_NAMES, start=1):
        known = [(index, row[0], value) for index, row in enumerate(history) if (value := row[column]) is not None]
        before, after = [v for i, _, v in known if i < earlier], [(step, v) for i, step, v in known if i >= earlier]
        if not before or not after:
            continue
        usual, now = median(before[-20:]), median(value for _, value in after[-3:])
        if column <= _JUMPS:
            top = max(value for _, value in after)
            if top > 3 * max(before[-20:] if column > 1 else [usual]) > 0:
                high = [step for step, value in after if value >= top / 2]
                when = f"step {high[0]}" if len(high) == 1 else f"steps {high[0]} to {high[-1]}"
                phrases.append(
                    f"{name} reached {top:.2g} at {when}, {top / (usual or max(before)):.3g} times its usual size"
                )
        elif name == _NAMES[-1]:
            if abs(now - usual) > 0.25:
                phrases.append(f"{name} went from {usual:.0%} to {now:.0%}")
        elif not usual / 1.5 <= now <= usual * 1.5 and abs(now - usual) > 0.05:
            phrases.append(f"{name} went from {usual:.3g} to {now:.3g}")
    return phrases
