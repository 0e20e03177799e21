"""One line of JSON for each finished run, so that an interrupted benchmark goes on where it stopped."""

from pathlib import Path
from typing import Any

from trl_grpo_guard.core import storage

from .plan import TUNING_SEED, Case, grid, seeds, tuned_as

Run = dict[str, Any]


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, case: Case, run: Run) -> None:
        storage.write_lines(self._path(case), [*self._runs(case), run])

    def find(self, case: Case, arm: str, settings: dict[str, Any], seed: int) -> Run | None:
        wanted = (arm, settings, seed)
        return next((run for run in self._runs(case) if (run["arm"], run["settings"], run["seed"]) == wanted), None)

    def tuning(self, case: Case, arm: str) -> list[Run]:
        return [run for settings in grid(arm) if (run := self.find(case, arm, settings, TUNING_SEED))]

    def tuned_settings(self, case: Case, arm: str) -> dict[str, Any] | None:
        """The point of the grid that ended best on the tuning seed, or `None` until all have been run."""
        arm = tuned_as(arm)
        runs = self.tuning(case, arm)
        if len(runs) < len(grid(arm)):
            return None
        return max(runs, key=lambda run: run["curve"]["pass_at_1"][-1])["settings"]

    def measured(self, case: Case, arm: str) -> list[Run]:
        settings = self.tuned_settings(case, arm)
        return [run for seed in seeds(arm) if settings and (run := self.find(case, arm, settings, seed))]

    def _path(self, case: Case) -> Path:
        return self._folder / f"{case.name}.jsonl"

    def _runs(self, case: Case) -> list[Run]:
        return storage.read_lines(self._path(case)) if self._path(case).exists() else []
