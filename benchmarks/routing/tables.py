"""The stored runs as Markdown tables."""

from collections.abc import Sequence
from statistics import fmean

from .figures import area, spread
from .plan import ARMS, Case
from .store import Run, Store


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def describe(store: Store, case: Case) -> str:
    measured = {arm: runs for arm in case.arms if (runs := store.measured(case, arm))}
    rows = [{"Arm": ARMS[arm].label} | _summary(runs) for arm, runs in measured.items()]
    finals = table(list(rows[0]), [list(row.values()) for row in rows])
    tuned = [arm for arm in case.arms if case.is_tuned and not ARMS[arm].tuned_as]
    tuning = [[ARMS[arm].label, ", ".join(map(_tried, store.tuning(case, arm)))] for arm in tuned]
    title = f"## {case.title}, {case.tokens:,} generated tokens"
    return "\n\n".join([title, finals, table(["Tuning", "Settings: area / final pass@1, best first"], tuning)])


def _summary(runs: Sequence[Run]) -> dict[str, str]:
    last = {name: [run["curve"][name][-1] for run in runs] for name in runs[0]["curve"]}
    cells = {"pass@1": spread(last["pass_at_1"]), "By seed": ", ".join(f"{score:.2f}" for score in last["pass_at_1"])}
    cells["Area"] = f"{fmean(area(run['curve']) for run in runs):.2f}"
    if "hand_offs" in last:
        cells["Most hand-offs"] = f"{max(last['hand_offs']):.3f}"
    if "old_kinds" in last:
        cells["Old kinds"] = spread(last["old_kinds"])
        cells["Old kinds, over the run"] = f"{fmean(fmean(run['curve']['old_kinds']) for run in runs):.3f}"
        cells["Tokens on them"] = f"{fmean(run['old_tokens'] for run in runs):,.0f}"
    return cells | {"Seconds": f"{fmean(last['seconds']):.0f}"}


def _tried(run: Run) -> str:
    settings = " ".join(map(str, run["settings"].values()))
    return f"{settings}: {area(run['curve']):.2f} / {run['curve']['pass_at_1'][-1]:.2f}"
