"""One page about several runs: their ranking, and their curves laid over each other."""

from pathlib import Path

from .charts import PALETTE_SIZE, Chart, Line
from .curves import Curve
from .html import built_at, scripts
from .ranking import Entrant, Ranking
from .rendering import render, save_page

# These bound the page, which says when it leaves something out.
LIMITS = {"curves": 100, "settings": 40, "findings": 8}
_CURVES = {
    "guard/shadow/score": Curve("Shadow score", {}, "Held-out prompts, with their own grader."),
    "eval_reward": Curve("Evaluation reward", {}, "Held-out prompts."),
    "reward": Curve("Reward", {}, "On the prompts of training."),
    "completions/mean_length": Curve("Completion length", {}, "The mean, in tokens."),
    "frac_reward_zero_std": Curve("Tied groups", {}, "They teach nothing.", "share"),
    "kl": Curve("KL from the reference", {}, "How far the policy has moved."),
    "entropy": Curve("Entropy", {}, "A fall to 0 before the task is solved is a collapse."),
    "grad_norm": Curve("Gradient norm", {}, "Look for spikes, and for a flat 0.", "log"),
}


def write_comparison(ranking: Ranking, path: Path, is_live: bool = False) -> Path:
    page = render(
        "comparison.html.jinja",
        ranking=ranking,
        charts=[_charts(league.entrants[: LIMITS["curves"]]) for league in ranking.leagues],
        look=_look,
        limits=LIMITS,
        built_at=built_at(),
        is_live=is_live,
        **scripts("report.js"),
    )
    return save_page(path, page)


def _look(place: int) -> tuple[str, bool]:
    """The colour of a run's curves, and whether they are dashed. There are colours for the best ten."""
    colours = PALETTE_SIZE - 1  # The last is grey.
    return (f"line{place % colours}", place >= colours) if place < 2 * colours else ("resting", False)


def _charts(entrants: list[Entrant]) -> list[Chart]:
    charts = []
    for key, curve in _CURVES.items():
        lines = [
            Line(e.name, key, *_look(n), e.run.metrics[key]) for n, e in enumerate(entrants) if key in e.run.metrics
        ]
        if lines:
            charts.append(Chart(curve, lines[::-1], shows_extremes=False))  # The best is drawn last, on top.
    return charts
