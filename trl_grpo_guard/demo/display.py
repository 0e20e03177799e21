"""What the demo shows in the terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from .desk.environment import FAILED, HANDED_OFF, SOLVED
from .desk.evaluation import Score
from .desk.tickets import MISSING_TOOL_KIND, REQUESTS

INTRODUCTION = (
    f"A tiny agent works at an after-sales desk. Solving a ticket earns {SOLVED}, handing it to a person {HANDED_OFF}, "
    f"and failing {FAILED}. Where every rollout of a ticket fails, stock GRPO pushes hard toward the hand-off. The "
    f"guard leaves such groups out and practises the ticket in stages. Tickets of the kind '{MISSING_TOOL_KIND}' need "
    "a tool that the desk lacks.\n"
)


@contextmanager
def progress_bar(name: str, total: int, console: Console) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the amount done."""
    columns = TextColumn("{task.description:<10}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    if not console.is_terminal:  # There the bar appears only once it is full.
        console.print(f"Training: {name}")
    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        bar = progress.add_task(name, total=total)
        yield lambda done: progress.update(bar, completed=done)


def comparison(scores: dict[str, Score], tokens: dict[str, int], tickets: int) -> Table:
    table = Table(f"On {tickets:,} held-out tickets", box=box.SIMPLE_HEAD)
    for name in scores:
        table.add_column(name, justify="right")
    table.add_row("pass@1, solvable kinds", *(f"{score.pass_at_1:.2f}" for score in scores.values()), style="bold")
    table.add_row("Handed to a person", *(f"{score.hand_offs:.2f}" for score in scores.values()), style="bold")
    table.add_row("Tokens generated", *(f"{tokens.get(name, 0):,}" for name in scores), end_section=True)
    for kind in REQUESTS:
        label = f"{kind} (tool missing)" if kind == MISSING_TOOL_KIND else kind
        table.add_row(f"pass@1, {label}", *(f"{score.by_kind[kind]:.2f}" for score in scores.values()))
    return table
