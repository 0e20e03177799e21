"""Can the verdict be trusted? `python -m benchmarks.verdict PART` measures one part, stores it and prints it."""

import argparse
import json
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"
_RUINS = ("planted", "blind", "gamed", "blind_gamed")
PARTS = ("stats", "public", "healthy", *_RUINS, "reports", "rollback", "reading", "shipping")


def measure(part: str, folder: Path | None) -> Iterable[dict[str, Any]]:
    """Each part is imported when it is asked for, as two of them need no torch."""
    module = import_module(f".{'ruins' if part in _RUINS else part}", __package__)
    if part == "healthy":
        return _until_a_hundred(module)
    if part == "public":
        return module.measure(folder)
    return getattr(module, part if part in _RUINS else "measure")()


def _until_a_hundred(healthy: Any) -> Iterator[dict[str, Any]]:
    found = 0
    for case in healthy.plan():
        yield (result := healthy.measure(case))
        if (found := found + healthy.is_healthy(result)) == 100:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("folder", nargs="?", type=Path, help="for `public`: one folder a run, and labels.json")
    asked = parser.parse_args()
    if (asked.part == "public") != (asked.folder is not None):
        parser.error("the part `public` takes a folder, and no other part does")
    RESULTS.mkdir(exist_ok=True)
    with (RESULTS / f"{asked.part}.jsonl").open("w") as stored:
        for row in measure(asked.part, asked.folder):
            print(line := json.dumps(row), flush=True)
            print(line, file=stored, flush=True)


if __name__ == "__main__":
    main()
