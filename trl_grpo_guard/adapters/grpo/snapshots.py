"""What only the subclass can add to a verdict and a snapshot."""

from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from ...audit.tokens import GAP_EDGES, RATIO_EDGES
from ...core.facts import RunFacts
from ...core.snapshot import Snapshot
from .observer import Observer
from .seams import what_is_lost
from .token_views import token_rows

_TASKS_IN_SNAPSHOT = 200
_EXPECTED_ZEROS = "Each batch gets one update, so a loss near 0 and a clip ratio of 0 are expected."


def standing_notes(facts: RunFacts) -> list[str]:
    if facts.blind_spot:
        return [what_is_lost(facts.blind_spot)]
    return [] if facts.objective.reuses_batches else [_EXPECTED_ZEROS]


def with_details(observer: Observer, tokenizer: PreTrainedTokenizerBase, snapshot: Snapshot) -> Snapshot:
    snapshot = replace(snapshot, routes=dict(observer.routes))
    if (audited := observer.audited) is not None:
        totals = audited.totals
        snapshot = replace(
            snapshot,
            gap_histogram={"edges": GAP_EDGES.tolist(), "counts": totals["gap_bins"].tolist()},
            ratio_histogram={"edges": RATIO_EDGES.tolist(), "counts": totals["ratio_bins"].tolist()},
            token_rows=token_rows(audited.shown, tokenizer),
            worst_tokens=audited.worst.tokens(tokenizer),
        )
    if observer.scheduler and (ledger := observer.scheduler.ledger) is not None:
        snapshot = replace(snapshot, task_counts=ledger.counts(), tasks=ledger.most_urgent(_TASKS_IN_SNAPSHOT))
    return snapshot
