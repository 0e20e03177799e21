"""What routing has spent and saved over a run, for the final verdict."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..core.rollouts import Rollouts


def spending(rounds: Sequence[Rollouts]) -> Counter[str]:
    """Of one batch, whose first round is followed by its refills. All but `tokens` count rollouts."""
    spent: Counter[str] = Counter()
    for number, played in enumerate(rounds):
        spent["tokens"] += int(played.lengths.sum())
        for kind, route, size in zip(played.kinds, played.routes, played.present.sum(axis=1).tolist(), strict=True):
            spent.update({"rollouts": size, kind: size, "refill": size * (number > 0), route: size})
    return spent


def not_generated(stock_rollouts: int, rows_drawn: int, rows_left_out: int) -> int:
    """How many of a stock batch's rollouts would have gone to the rows that routing left out.

    Routing may pass over far more rows than a batch holds, and a group for each would overstate the saving.
    """
    return round(stock_rollouts * rows_left_out / max(rows_left_out + rows_drawn, 1))


def describe(account: Counter[str], tasks: Mapping[str, int] | None, is_whole: bool) -> list[str]:
    """`is_whole` is false after a resume from a checkpoint that kept no account."""
    if not account["rollouts"]:
        return []
    sentences = [
        f"Routing generated {account['rollouts']:,} rollouts ({account['tokens']:,} tokens)"
        f"{'' if is_whole else ' since the resume'}: {account['stage']:,} on stages, {account['review']:,} on reviews "
        f"and {account['refill']:,} in refills. {account['train']:,} had signal to train on."
    ]
    if tasks is not None:
        statuses = ("mastered", "learning", "staged", "resting", "blocked")
        sentences += [
            f"It did not generate about {account['not generated']:,} that stock TRL would have spent on rows that were "
            f"mastered or out of reach. Tasks: {', '.join(f'{tasks[status]:,} {status}' for status in statuses)}."
        ]
    return sentences
