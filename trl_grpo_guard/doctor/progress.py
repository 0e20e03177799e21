"""Keeps each batch of a row audit on disk, so that an interrupted audit goes on where it stopped."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from ..monitor.findings import Finding
from ..monitor.rollouts import Rollouts
from ..report.audit_files import AuditFiles
from ..routing.feeds import content_key
from .protocols import Numbered, Trainer
from .rows import RowTally
from .verifier import disagree

WITNESSES = 4  # groups


class Progress:
    """Rank 0 reads and writes, and every rank goes by what it read. A write that fails does not end the audit."""

    def __init__(self, trainer: Trainer, asked: Sequence[Any]) -> None:
        self._trainer, self._ranks, self._is_main = trainer, trainer.ranks, trainer.ranks.index == 0
        self.files = AuditFiles(trainer.setup.output_dir, f"{content_key([*asked, trainer.identity()]) % 2**64:016x}")
        self._error: OSError | None = None
        self._has_header = False

    def resume(self, rows: Iterator[Numbered], tally: RowTally) -> Iterator[Numbered]:
        """Tally the stored batches whose rows and rewards are still the same, and return the rows that are left."""
        header, *entries = self._ranks.objects(self.files.stored_lines() if self._is_main else None)[0] or [{}]
        kept: list[dict[str, Any]] = []
        for entry in entries:
            batch = list(islice(rows, len(entry["tasks"])))
            if content_key(batch) != entry["key"] or not (kept or self._scores_as_before(header, batch)):
                rows = chain(batch, rows)
                break
            tally.add(entry)
            kept.append(entry)
        if kept:
            self._has_header = True
            self.write(lambda: self.files.begin([header, *kept]))
        return rows

    def add(self, batch: Sequence[Numbered], sampled: Sequence[int], rollouts: Rollouts | None, entry: Any) -> None:
        """`sampled` are the places in `batch` of the rows that `rollouts` starts with."""
        if not self._has_header:
            self._has_header, size = True, self._trainer.watch.facts.group_size or 1
            texts = rollouts.completions if rollouts else []
            witnesses = [[place, texts[n * size : (n + 1) * size]] for n, place in enumerate(sampled[:WITNESSES])]
            header = {"witnesses": witnesses, "rewards": self._score(witnesses, batch)}
            self.write(lambda: self.files.begin([header]))
        self.write(lambda: self.files.add(entry | {"key": content_key(batch)}))

    def write(self, action: Callable[[], Any]) -> Any:
        try:
            return action() if self._is_main else None
        except OSError as error:
            self._error = error
            return None

    def failures(self, step: int) -> list[Finding]:
        if not (error := self._ranks.objects(self._error and str(self._error))[0]):
            return []
        message, fix = "The audit's files could not be written.", "make room in output_dir, or choose another."
        return [Finding("guard.write_failed", "warning", step, message, {"summary": f"{error}."}, fix)]

    def _score(self, witnesses: Sequence[Any], batch: Sequence[Numbered]) -> np.ndarray:
        functions = range(len(self._trainer.setup.reward_funcs))
        groups = [({"prompt": []} | batch[place][1], completions) for place, completions in witnesses]
        return np.concatenate([np.zeros((0, len(functions))), *self._trainer.new_scorer()(groups, functions, False)])

    def _scores_as_before(self, header: dict[str, Any], batch: Sequence[Numbered]) -> bool:
        """A reward can change with no change to its own code, so a few stored rollouts are scored again."""
        now = self._score(header["witnesses"], batch)
        before = np.array(header["rewards"], float).reshape(now.shape)
        return not any(map(disagree, before.T, now.T))
