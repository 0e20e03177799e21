"""Finds the tokens that a stage scores, from its rollouts alone.

A stage often scores only the start of a completion. The rest would share the advantage by chance, and the policy would
grow sure of wrong steps before any stage had scored them.
"""

from collections.abc import Sequence


def deciding_length(completions: Sequence[Sequence[int]], is_correct: Sequence[bool]) -> int | None:
    """The length of the shortest start that all correct completions share, and no wrong one does.

    `None` where there is no such start, as when a stage can be solved in many ways. A lone success shows nothing,
    since every completion has a start of its own.
    """
    right = [ids for ids, correct in zip(completions, is_correct, strict=True) if correct]
    wrong = [ids for ids, correct in zip(completions, is_correct, strict=True) if not correct]
    if len(right) < 2 or not wrong:
        return None
    length = 1 + max(_shared_length(right[0], ids) for ids in wrong)
    return length if all(_shared_length(right[0], ids) >= length for ids in right) else None


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((place for place, (one, other) in enumerate(pairs) if one != other), len(pairs))
