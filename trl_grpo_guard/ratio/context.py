"""Finds that the sampler and the trainer read different text. Tensors are (N,), one value for each token."""

from dataclasses import dataclass

from torch import Tensor

from ..monitor.records import Cause

_FEWEST_TOKENS = 4


@dataclass(frozen=True)
class Contexts:
    turns: Tensor  # counted from 1
    prompt_lengths: Tensor  # of the prompt that the trainer has
    # Where `rollout_func` returned another prompt than its row's:
    given_lengths: Tensor | None = None
    given_logps: Tensor | None = None  # scored after the row's own
    differs_from: int = 0  # the first place at which the two differ


def find_other_context(plain: Tensor, sampler: Tensor, contexts: Contexts, floor: float) -> tuple[Cause, float] | None:
    """The cause, and the gap that is left without it. `plain` are the trainer's log-probs."""
    gaps = (plain - sampler).abs()
    if (gap := float(gaps.mean())) <= floor:
        return None
    if contexts.given_logps is not None and contexts.given_lengths is not None:
        left = float((contexts.given_logps - sampler).abs().mean())
        if left < max(floor, gap / 5) and left < gap / 2:
            lengths = [int(each.max()) for each in (contexts.prompt_lengths, contexts.given_lengths)]
            details = {"where": "prompt", "from_token": contexts.differs_from, "prompt_lengths": lengths}
            return Cause("ratio.context", gap - left, details), left
    for name, values in (("turn", contexts.turns), ("length", contexts.prompt_lengths)):
        levels = values.unique().tolist()
        by_level = [float(gaps[values == level].mean()) for level in levels]
        for index in range(1, len(levels) if name == "turn" or len(levels) > 2 else 0):
            later = values >= levels[index]
            agreed, parted = max(by_level[:index]), float(gaps[later].mean())
            enough = min(int(later.sum()), int((~later).sum())) >= _FEWEST_TOKENS
            if enough and agreed <= min(floor, parted / 5) and min(by_level[index:]) > max(floor / 2, 5 * agreed):
                return Cause("ratio.context", gap - agreed, {"where": name, f"from_{name}": levels[index]}), agreed
    return None
