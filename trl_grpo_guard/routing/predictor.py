"""Learns online which prompts will have signal. Shapes: P prompts, D numbers in a hidden state."""

import math
from typing import Any

import numpy as np

REMEMBERED_GROUPS = 512  # The policy changes, and with it both its hidden states and what it can solve.
JUDGED_GROUPS = 256
FEWEST_GROUPS = 8
# In standard errors. The test is repeated all through a run, so the usual 2 would trust noise.
TRUSTED_FROM, TRUSTED_UNTIL = 3.0, 1.0


class SignalPredictor:
    """Ridge regression from a prompt's hidden state to its group's std, with a record of how well it has predicted."""

    def __init__(self) -> None:
        self.is_trusted = False
        self.groups = 0
        self._states, self._targets = np.zeros((0, 0), np.float32), np.zeros(0)
        # For each group: its score from before it was rolled out, and how much more signal it had than those before.
        self._record = np.zeros((0, 2))
        self._fit: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def skill(self) -> float:
        """By how many standard errors groups with a higher score have had signal more often."""
        if len(self._record) < FEWEST_GROUPS:
            return 0.0
        products = (self._record - self._record.mean(axis=0)).prod(axis=1)
        return float(products.sum() / (math.sqrt(products @ products) or math.inf))

    def scores(self, states: np.ndarray) -> np.ndarray:
        """(P, D) → (P,). Higher means likelier to have signal. NaN until there is enough to learn from."""
        if len(self._targets) < FEWEST_GROUPS:
            return np.full(len(states), np.nan)
        mean, weights = self._fit = self._fit or self._solve()
        return (states - mean) @ weights

    def learn(self, states: np.ndarray, scores: np.ndarray, targets: np.ndarray) -> None:
        """`targets` is 0 for a group with no signal, and otherwise says how much it had."""
        if (was_scored := np.isfinite(scores)).any():
            # Taken from the recent share, or a policy that merely gets better would make any drifting score look good.
            surprise = (targets > 0) - np.mean(self._targets[-32:] > 0)
            self._record = np.vstack([self._record, np.c_[scores, surprise][was_scored]])[-JUDGED_GROUPS:]
        self._states = np.vstack([self._states.reshape(-1, states.shape[1]), states])[-REMEMBERED_GROUPS:]
        self._targets = np.append(self._targets, targets)[-REMEMBERED_GROUPS:]
        self.groups, self._fit = self.groups + len(targets), None
        self.is_trusted = self.skill > (TRUSTED_UNTIL if self.is_trusted else TRUSTED_FROM)

    def state_dict(self) -> dict[str, Any]:
        arrays = {"states": self._states, "targets": self._targets, "record": self._record}
        return arrays | {"is_trusted": self.is_trusted, "groups": self.groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._states, self._targets, self._record = state["states"], state["targets"], state["record"]
        self.is_trusted, self.groups, self._fit = state["is_trusted"], state["groups"], None

    def _solve(self) -> tuple[np.ndarray, np.ndarray]:
        """In the dual form, as there are fewer groups than numbers in a real model's hidden state."""
        states = self._states.astype(float)
        mean, std = states.mean(axis=0), states.std(axis=0)
        # What differs only by rounding must not be blown up to the size of what really differs.
        std = np.where(std > 1e-5 * np.abs(states).mean(), std, np.inf)
        standard, size = (states - mean) / std, states.shape[1]
        gram = standard @ standard.T + size * np.eye(len(states))
        return mean, standard.T @ np.linalg.solve(gram, self._targets - self._targets.mean()) / std
