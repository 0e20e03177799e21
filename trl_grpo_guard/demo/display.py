"""What the demo shows in the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from .desk.evaluation import Score
from .long_desk.tickets import PROCEDURES

FLAT = (
    "1. A flat run. A tiny agent learns to settle short support tickets, at TRL's default learning rate. The reward "
    "shows nothing, and the guard says why. Then it trains again with adaptive_learning_rate=True.\n"
)
STAGES = (
    "2. Tasks that are out of reach. Now the tickets take up to nine calls. The agent almost never gets a long "
    "one right by chance, so GRPO has no success to learn from. The guard practises such tickets in stages. Stock TRL "
    "runs at the best settings that a search found, once on the tickets and once with the same stages mixed into its "
    "dataset. Each run generates as many tokens.\n"
)
COLLAPSE = (
    "3. A collapse. The agent that the guard trained goes on training, and three updates are made at 100 times the "
    "learning rate. Both trainers save checkpoints, and the guard has max_rollbacks=2.\n"
)


@contextmanager
def progress_bar(name: str, total: int, console: Console) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the amount done."""
    columns = TextColumn("{task.description:<22}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    if not console.is_terminal:  # There the bar appears only once it is full.
        console.print(f"Training: {name}")
    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        bar = progress.add_task(name, total=total)
        yield lambda done: progress.update(bar, completed=done)


def comparison(scores: dict[str, Score], tickets: int, tokens: dict[str, int] | None = None) -> Table:
    """With `tokens`, also what each run spent, and each kind of ticket."""
    table = Table(f"On {tickets:,} held-out tickets", box=box.SIMPLE_HEAD)
    for name in scores:
        table.add_column(name, justify="right")
    table.add_row("pass@1", *(f"{score.pass_at_1:.2f}" for score in scores.values()), style="bold")
    if tokens is None:
        return table
    table.add_row("Handed to a person", *(f"{score.hand_offs:.2f}" for score in scores.values()))
    table.add_row("Tokens generated", *(f"{tokens.get(name, 0):,}" for name in scores), end_section=True)
    for kind, calls in PROCEDURES.items():
        table.add_row(f"{kind}, {len(calls.split())} calls", *(f"{each.by_kind[kind]:.2f}" for each in scores.values()))
    return table
