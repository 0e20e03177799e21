"""The stored runs as Markdown tables."""

import math
from collections.abc import Sequence
from statistics import fmean

from trl_grpo_guard.demo.desk.tickets import MISSING_TOOL_KIND

from .figures import Curve, cost_to_reach, mean_curve, share_of_cost, spread
from .plan import ABLATION_SEEDS, ABLATIONS, LABELS, Case
from .store import Run, Store


def describe(store: Store, case: Case) -> str:
    measured = {arm: runs for arm in case.arms if (runs := store.measured(case, arm))}
    parts = [f"## {case.title}, {case.tokens:,} generated tokens", _finals(measured, case)]
    if "dapo" in measured:
        parts += [_race(arm, measured[arm], measured["dapo"]) for arm in ("guard", "oracle") if arm in measured]
    if "guard" in measured and case.task == "desk":
        parts += [_resume(measured["guard"]), _ablation(measured)]
    return "\n\n".join([*parts, _tuning(store, case)])


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _last(runs: Sequence[Run], column: str) -> list[float]:
    return [run["curve"][column][-1] for run in runs]


def _finals(measured: dict[str, list[Run]], case: Case) -> str:
    scores = {"pass_at_1": "pass@1"} | ({"hand_offs": "Hand-offs"} if case.task == "desk" else {})
    rows = [
        [
            LABELS[arm],
            len(runs),
            *(spread(_last(runs, column)) for column in scores),
            *(f"{fmean(_last(runs, column)):.0f}" for column in ("step", "seconds")),
        ]
        for arm, runs in measured.items()
        if arm not in ABLATIONS
    ]
    for runs in list(measured.values())[:1]:
        rows.insert(0, ["Warm start", "", *(f"{runs[0]['curve'][column][0]:.3f}" for column in scores), 0, 0])
    return _table(["Arm", "Seeds", *scores.values(), "Steps", "Seconds"], rows)


def _race(arm: str, runs: Sequence[Run], dapo_runs: Sequence[Run]) -> str:
    pairs = [(run["curve"], dapo["curve"]) for run, dapo in zip(runs, dapo_runs, strict=False)]
    racer, dapo = (mean_curve(curves) for curves in zip(*pairs, strict=True))
    rows = [
        [
            name,
            _share(racer, dapo, cost),
            ", ".join(_share(*pair, cost) for pair in pairs),
            _share(dapo, dapo, cost),
        ]
        for cost, name in (("tokens", "Share of its tokens"), ("seconds", "Share of its time"))
    ]
    header = [f"To DAPO's final {dapo['pass_at_1'][-1]:.3f}", LABELS[arm], "By seed", "DAPO itself"]
    gains = [ours["pass_at_1"][-1] - theirs["pass_at_1"][-1] for ours, theirs in pairs]
    return f"{_table(header, rows)}\n\nFinal pass@1, {arm} − DAPO by seed: {spread(gains)}"


def _share(curve: Curve, baseline: Curve, cost: str) -> str:
    share = share_of_cost(curve, baseline, cost)
    return f"{share:.2f}" if math.isfinite(share) else "not reached"


def _resume(runs: Sequence[Run]) -> str:
    rows = []
    for name, parts in (("Without the tool", runs), ("Resumed with it", [run["resumed"] for run in runs])):
        blocked = sum(part["statuses"][MISSING_TOOL_KIND] == "blocked" for part in parts)
        scores = [spread(_last(parts, column)) for column in ("missing_tool_kind", "pass_at_1")]
        rows.append([name, f"{blocked} of {len(parts)}", *scores])
    return _table([f"Kind `{MISSING_TOOL_KIND}`", "Blocked at the end", "Its pass@1", "pass@1 of the rest"], rows)


def _ablation(measured: dict[str, list[Run]]) -> str:
    rows = []
    for arm in (*ABLATIONS, "guard"):
        if runs := measured.get(arm, [])[: len(ABLATION_SEEDS)]:
            costs = [cost_to_reach(run["curve"], 0.9, "tokens") / 1000 for run in runs]
            rows.append([LABELS[arm], spread(_last(runs, "pass_at_1")), ", ".join(f"{cost:.0f}" for cost in costs)])
    return _table(["Ablation", "pass@1", "Thousands of tokens to 0.90, by seed"], rows)


def _tuning(store: Store, case: Case) -> str:
    rows = []
    for arm in case.arms:
        runs, best = store.tuning(case, arm), store.tuned_settings(case, arm)
        if runs:
            rows.append([LABELS[arm], ", ".join(_tuning_cell(run, run["settings"] == best) for run in runs)])
    return _table(["Tuning", "Learning rate / refill rounds or sharpness: final pass@1"], rows)


def _tuning_cell(run: Run, chosen: bool) -> str:
    cell = f"{' / '.join(f'{value:g}' for value in run['settings'].values())}: {run['curve']['pass_at_1'][-1]:.3f}"
    return f"**{cell}**" if chosen else cell
