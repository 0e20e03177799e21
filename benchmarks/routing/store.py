"""One line of JSON for each finished run, so that an interrupted benchmark goes on where it stopped."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trl_grpo_guard.monitor import storage

from .figures import area
from .plan import ARMS, FIRST_SEED, STOCK, TUNING_SEED, Case

Run = dict[str, Any]
Settings = dict[str, Any]


class Store:
    """`train` makes a run that is missing."""

    def __init__(self, folder: Path, train: Callable[[Case, str, Settings, int], Run]) -> None:
        self._folder, self._train = folder, train

    def tuning(self, case: Case, arm: str) -> list[Run]:
        """The runs that were tried on the tuning seed, the one with the largest area under its curve first."""
        search = case.search(arm)
        best, tried = {name: values[0] for name, values in search.items()}, {}
        for name, values in search.items():
            runs = [self._run(case, arm, best | {name: value}, TUNING_SEED) for value in values]
            tried |= {str(run["settings"]): run for run in runs}
            best = max(runs, key=lambda run: area(run["curve"]))["settings"]
        return sorted(tried.values(), key=lambda run: -area(run["curve"]))

    def best_stock(self, case: Case) -> str:
        return max((arm for arm in STOCK if arm in case.arms), key=lambda arm: area(self.tuning(case, arm)[0]["curve"]))

    def measured(self, case: Case, arm: str) -> list[Run]:
        """One run for each seed. Of the stock arms, only the best is run on them."""
        if arm in STOCK and arm != self.best_stock(case):
            return []
        settings = {"learning_rate": case.rates[0]}
        if case.is_tuned:
            settings = self.tuning(case, ARMS[arm].tuned_as or arm)[0]["settings"]
        seeds = case.seeds * (2 if arm in case.closer_look else 1)
        return [self._run(case, arm, settings, seed) for seed in range(FIRST_SEED, FIRST_SEED + seeds)]

    def _run(self, case: Case, arm: str, settings: Settings, seed: int) -> Run:
        path = self._folder / f"{case.name}.jsonl"
        runs = storage.read_lines(path) if path.exists() else []
        for run in runs:
            if (run["arm"], run["settings"], run["seed"]) == (arm, settings, seed):
                return run
        run = {"arm": arm, "settings": settings, "seed": seed} | self._train(case, arm, settings, seed)
        storage.write_lines(path, [*runs, run])
        return run
