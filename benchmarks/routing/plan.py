"""The cases, the arms that are compared on each, and the grid on which every arm is tuned."""

from dataclasses import dataclass
from itertools import product
from typing import Any

SEEDS = (0, 1, 2, 3, 4)
ABLATION_SEEDS = SEEDS[:3]
TUNING_SEED = 100

LEARNING_RATES = (1e-4, 3e-4, 1e-3)
REFILL_ROUNDS = (2, 8)
ORACLE_SHARPNESS = (1, 3)

CURVE_POINTS = 20
RESUME_TOKENS = 60_000

LABELS = {
    "stock": "Stock TRL",
    "dapo": "DAPO-style sampling",
    "matched": "DAPO-style, with the guard's settings",
    "oracle": "DAPO-style, with an oracle's prompts",
    "filter": "Filter only",
    "replay": "Filter and replay",
    "guard": "Guard",
}
MAIN_ARMS = ("stock", "dapo", "guard")
ABLATIONS = ("filter", "replay")


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    task: str
    rows: int
    tokens: int
    arms: tuple[str, ...] = MAIN_ARMS
    easy_rows: int = 0  # If set, exactly this many of the rows are sums with no carry.


CASES = {
    case.name: case
    for case in (
        Case("desk", "Desk", "desk", rows=6000, tokens=150_000, arms=(*MAIN_ARMS, *ABLATIONS)),
        Case("epochs", "Addition, many passes", "addition", rows=512, tokens=240_000, arms=(*MAIN_ARMS, "oracle")),
        Case(
            "single-pass",
            "Addition, single pass",
            "addition",
            rows=18_000,
            tokens=100_000,
            arms=(*MAIN_ARMS, "matched"),
        ),
        Case("mostly-easy", "Addition, mostly easy rows", "addition", 512, 120_000, ("dapo", "guard"), easy_rows=384),
    )
}


def tuned_as(arm: str) -> str:
    """Arms that are to differ from the guard in their routing alone take its settings."""
    return "guard" if arm in (*ABLATIONS, "matched") else arm


def grid(arm: str) -> list[dict[str, Any]]:
    if arm == "stock":
        return [{"learning_rate": rate} for rate in LEARNING_RATES]
    if arm == "oracle":
        return [
            {"learning_rate": rate, "sharpness": power} for rate, power in product(LEARNING_RATES, ORACLE_SHARPNESS)
        ]
    return [{"learning_rate": rate, "refill_rounds": rounds} for rate, rounds in product(LEARNING_RATES, REFILL_ROUNDS)]


def seeds(arm: str) -> tuple[int, ...]:
    return ABLATION_SEEDS if arm in ABLATIONS else SEEDS
