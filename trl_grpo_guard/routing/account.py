"""What routing has spent and saved over a run, for the final verdict."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..monitor.rollouts import Rollouts

_STATUSES = ("mastered", "learning", "staged", "resting", "blocked")


class Account:
    """Attributes:
    spent: All but `tokens` count rollouts.
    """

    def __init__(self, spent: Mapping[str, int] | None = None) -> None:
        self.spent = Counter(spent)

    def add_batch(self, rounds: Sequence[Rollouts]) -> None:
        """Its first round is followed by its refills."""
        for number, played in enumerate(rounds):
            self.spent["tokens"] += int(played.lengths.sum())
            for kind, route, size in zip(played.kinds, played.routes, played.present.sum(axis=1).tolist(), strict=True):
                self.spent.update({"rollouts": size, kind: size, "refill": size * (number > 0), route: size})

    def add_left_out(self, stock_rollouts: int, rows_drawn: int, rows_left_out: int) -> None:
        """Count those of a stock batch's rollouts that would have gone to the rows that routing left out.

        Routing may pass over far more rows than a batch holds, and a group for each would overstate the saving.
        """
        self.spent["not generated"] += round(stock_rollouts * rows_left_out / max(rows_left_out + rows_drawn, 1))

    def describe(self, tasks: Mapping[str, int] | None, tokens_of_the_run: int) -> list[str]:
        spent = self.spent
        if not spent["rollouts"]:
            return []
        since = "" if spent["tokens"] == tokens_of_the_run else " since the resume"  # Its checkpoint kept no account.
        sentences = [
            f"Routing generated {spent['rollouts']:,} rollouts ({spent['tokens']:,} tokens){since}: {spent['stage']:,} "
            f"on stages, {spent['review']:,} on reviews and {spent['refill']:,} in refills. {spent['train']:,} had "
            "signal to train on."
        ]
        if tasks is not None:
            sentences += [
                f"It did not generate about {spent['not generated']:,} that stock TRL would have spent on rows that "
                f"were mastered or out of reach. Tasks: {', '.join(f'{tasks[name]:,} {name}' for name in _STATUSES)}."
            ]
        return sentences
