"""Part of the link "path": can the solutions be taught, and would they teach the right thing?"""

from collections.abc import Iterator

from ..monitor.history import History
from ..monitor.records import Evidence
from .base import Outcome, check, finding_for

_BARE_TOKENS = 16  # room for an answer and its tags
_TIMES_LONGER = 4


def is_being_taught(history: History) -> bool:
    """While solutions are taking effect, groups that all fail are expected. At the run's end they no longer are."""
    teaching = history.latest.teaching
    return teaching is not None and teaching.is_improving and not history.final


@check("rejected_solutions", "path", Evidence.MODEL)
def rejected_solutions(history: History) -> Iterator[Outcome]:
    teaching = history.latest.teaching
    if teaching is None or teaching.rejection is None:
        return
    fault = teaching.rejection["fault"]
    yield finding_for(
        history,
        "reward.rejects_solution",
        "in_training",
        "unusable" if fault else None,
        evidence={"rejected": teaching.rejected, "samples": [teaching.rejection["sample"]]},
        magnitude=teaching.rejected,
        tried=teaching.rejected + teaching.taught,
        sample=teaching.rejection["sample"],
        fault=fault,
    )


@check("bare_solutions", "path", Evidence.MODEL)
def bare_solutions(history: History) -> Iterator[Outcome]:
    """It never clears, as the completions are as short as the solutions once the harm is done."""
    teaching = history.latest.teaching
    if teaching is None or teaching.lengths is None:
        return
    solution, own = teaching.lengths
    if solution <= _BARE_TOKENS <= own and own >= _TIMES_LONGER * solution:
        yield finding_for(history, "routing.bare_solutions", evidence={"solution_tokens": solution, "own_tokens": own})
