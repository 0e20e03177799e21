"""Run what the results folder lacks, then print the tables and draw the curves."""

import argparse
import os
from pathlib import Path
from typing import Any

from .plan import CASES, LABELS, TUNING_SEED, Case, grid, seeds, tuned_as
from .store import Store

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.routing", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--arms", nargs="+", choices=list(LABELS), default=list(LABELS))
    parser.add_argument("--results", type=Path, default=HERE / "results", help="give a new folder to measure afresh")
    parser.add_argument("--models", type=Path, default=Path("runs/routing-models"), help="for the warm starts")
    parser.add_argument("--images", type=Path, help="folder to draw the curves in, such as docs/images")
    options = parser.parse_args()

    # Before torch is imported: one thread makes processor time equal to the wall time on an idle core.
    os.environ.update(OMP_NUM_THREADS="1", TRL_EXPERIMENTAL_SILENCE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    store = Store(options.results)
    cases = [CASES[name] for name in options.cases]
    for case in cases:
        for arm in case.arms:
            if arm in options.arms:
                _complete(store, case, arm, options.models)

    from .tables import describe

    print("\n\n".join(describe(store, case) for case in cases))
    if options.images:
        from .curves import draw

        draw(store, options.images)


def _complete(store: Store, case: Case, arm: str, models: Path) -> None:
    tuned_arm = tuned_as(arm)
    for settings in grid(tuned_arm):
        _ensure(store, case, tuned_arm, settings, TUNING_SEED, models)
    tuned = store.tuned_settings(case, arm)
    assert tuned is not None
    for seed in seeds(arm):
        _ensure(store, case, arm, tuned, seed, models)


def _ensure(store: Store, case: Case, arm: str, settings: dict[str, Any], seed: int, models: Path) -> None:
    if store.find(case, arm, settings, seed):
        return
    from .training import run

    result = run(case, arm, settings, seed, models)
    store.add(case, result)
    score, seconds = result["curve"]["pass_at_1"][-1], result["curve"]["seconds"][-1]
    print(f"{case.name} {arm} {settings} seed {seed}: pass@1 {score:.3f} after {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
