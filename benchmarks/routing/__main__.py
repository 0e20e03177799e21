"""Run what the results folder lacks, then print the tables and draw the curves."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

from .plan import CASES, Case

HERE = Path(__file__).parent


def main() -> None:
    names = list(CASES)
    parser = argparse.ArgumentParser("python -m benchmarks.routing", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--results", type=Path, default=HERE / "results", help="give a new folder to measure afresh")
    parser.add_argument("--models", type=Path, default=Path("runs/routing-models"), help="for the warm starts")
    parser.add_argument("--images", type=Path, help="folder to draw the curves in, such as docs/images")
    options = parser.parse_args()

    # Before torch is imported: one thread makes processor time equal to the wall time on an idle core.
    os.environ.update(OMP_NUM_THREADS="1", TRL_EXPERIMENTAL_SILENCE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    from .store import Store
    from .tables import describe

    store = Store(options.results, partial(_train, options.models))
    for name in options.cases:
        print(describe(store, CASES[name]), end="\n\n", flush=True)
    if options.images:
        from .curves import draw

        draw(store, options.images)


def _train(models: Path, case: Case, arm: str, settings: dict, seed: int) -> dict:
    from .training import run

    result = run(models, case, arm, settings, seed)
    score, seconds = result["curve"]["pass_at_1"][-1], result["curve"]["seconds"][-1]
    print(f"{case.name} {arm} {settings} seed {seed}: pass@1 {score:.3f} after {seconds:.0f} s", file=sys.stderr)
    return result


if __name__ == "__main__":
    main()
