"""The cases, the arms that are compared on each, and the settings over which every arm is tuned."""

from dataclasses import dataclass
from typing import Any

TUNING_SEED, FIRST_SEED = 100, 10  # Seeds under 10 and over 100 served to develop the life cycle.


@dataclass(frozen=True)
class Arm:
    """`settings` are those that make it what it is. With `group_routing` among them it is the guard, and else stock."""

    label: str
    settings: dict[str, Any]
    tuned_as: str | None = None  # An ablation takes the tuned settings of the arm that it differs from.


_FILTER = {"group_routing": True, "prompt_selection": "uniform"}
ARMS = {
    "group": Arm('Stock TRL, `"group"`', {"scale_rewards": "group"}),
    "batch": Arm('Stock TRL, `"batch"`', {"scale_rewards": "batch"}),
    "none": Arm('Stock TRL, `"none"`', {"scale_rewards": "none"}),
    "mixed": Arm("Stock TRL, stage rows mixed in", {}),
    # With routing off the guard has stock's gradient, and shares prefixes.
    "group-fast": Arm("Stock's gradient", {"group_routing": False}),
    "mixed-fast": Arm("Stock's gradient, stage rows mixed in", {"group_routing": False, "scale_rewards": "none"}),
    "dapo": Arm("DAPO-style sampling", _FILTER | {"min_group_std": 1e-6}),
    "filter": Arm("The filter alone", _FILTER),
    "guard": Arm("Full routing", {"group_routing": True}),
    "defaults": Arm("Routing, as it comes", {"group_routing": True}),
    "drop": Arm("Full routing, no replay", {"group_routing": True, "replay_fraction": 0.0}, tuned_as="guard"),
}
STOCK = ("group", "batch", "none")


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    tokens: int
    arms: tuple[str, ...]
    seeds: int
    rates: tuple[float, ...]
    betas: tuple[float, ...] = (0.0,)
    rows: int | None = None
    points: int = 12  # on its curve
    closer_look: tuple[str, ...] = ()  # These arms get twice the seeds, as they fail in few.
    is_tuned: bool = True  # If not, every arm takes the first rate.

    def search(self, arm: str) -> dict[str, tuple[Any, ...]]:
        """Tuned one setting after the other, starting from the first value of each."""
        if arm == "defaults":
            return {"learning_rate": self.rates}
        scales = {} if arm in STOCK else {"scale_rewards": ("batch", "none", "group")}
        refills = {"refill_rounds": (2, 0)} if arm in ("guard", "filter") else {}
        return {"learning_rate": self.rates, **scales, "beta": self.betas, **refills}


CASES = {
    case.name: case
    for case in (
        Case(
            "long-desk",
            "Long desk",
            tokens=120_000,
            arms=("defaults", "mixed", *STOCK, "filter", "dapo"),
            seeds=5,
            rates=(1e-3, 3e-4, 3e-3),
            betas=(0.02, 0.1, 0.0),
            closer_look=("defaults", "mixed"),
        ),
        Case("locks", "Locks", 80_000, ("defaults", "mixed"), 5, rates=(1e-3,), betas=(0.05, 0.0)),
        Case("hard-locks", "Hard locks", 80_000, ("defaults",), 5, rates=(1e-3,)),
        Case(
            "agent",
            "SmolLM2-135M with tools",
            72_000,
            ("defaults", "mixed-fast"),
            1,
            (2e-4,),
            points=8,
            closer_look=("defaults",),
            is_tuned=False,
        ),
        Case(
            "chain-sum",
            "SmolLM2-135M on chain sums",
            tokens=12_000,
            arms=("defaults", "mixed-fast", "group-fast"),
            seeds=2,
            rates=(3e-4,),  # On another seed, stock TRL did better with this than with 1e-3.
            points=2,
            is_tuned=False,
        ),
        Case("forgetting", "Forgetting", 40_000, ("guard", "drop", "filter", *STOCK), seeds=10, rates=(1e-3, 3e-4)),
        Case("desk", "Desk with tools", 50_000, ("defaults", *STOCK), seeds=3, rates=(1e-3, 3e-4)),
        Case("addition", "Addition", 60_000, ("guard", "filter", *STOCK), seeds=3, rates=(3e-4, 1e-3), rows=512),
    )
}
