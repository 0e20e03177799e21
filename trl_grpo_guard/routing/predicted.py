"""`prompt_selection="predicted"`: of the rows that the ledger would draw, the likeliest to have signal get rollouts."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from ..monitor.records import Prediction, RoutingEvidence
from ..monitor.rollouts import Rollouts, moments
from ..settings import RunSettings
from .choosing import Draw
from .feeds import Feed
from .predictor import JUDGED_GROUPS, SignalPredictor
from .queues import Allowance
from .scheduler import LedgerScheduler
from .stages import Ladder, Row

CANDIDATES = 4  # for each group that is chosen
UNIFORM_SHARE = 1 / 8


class PromptReader(Protocol):
    """What is needed of the policy. All ranks call it together, and get the same answers."""

    @property
    def error(self) -> str | None:
        """Why it can no longer read."""

    def hidden_states(self, rows: Sequence[Row]) -> np.ndarray | None:
        """(rows, hidden size), or `None` once there is an `error`."""

    def agreed(self, scores: np.ndarray) -> np.ndarray:
        """The first rank's, as the arithmetic of two machines may differ in its last digit."""


class PredictedScheduler(LedgerScheduler):
    """Uniform draws keep the kind "fresh", so the checks that need an unbiased sample see those alone."""

    def __init__(
        self,
        feed: Feed,
        ladder: Ladder,
        settings: RunSettings,
        groups_per_batch: int,
        has_kl: bool,
        reader: PromptReader,
    ) -> None:
        super().__init__(feed, ladder, settings, groups_per_batch, has_kl)
        self._reader, self._predictor, self._uniform = reader, SignalPredictor(), Allowance(0)
        self._read: dict[int, tuple[np.ndarray, float]] = {}  # by position: the hidden state, and its score
        self._recent_uniform = np.zeros((0, 2))  # for each group: whether it had signal, and its tokens
        self._totals: Counter[str] = Counter()  # of the whole run: tokens spent and saved
        self._unreported: Counter[str] = Counter()
        self._seconds = 0.0

    def observe(self, draws: Sequence[Draw], rollouts: Rollouts) -> None:
        super().observe(draws, rollouts)
        start = time.perf_counter()
        kinds, tokens = np.array([draw.kind for draw in draws]), rollouts.lengths.sum(axis=1)
        is_live, is_chosen = rollouts.routes == "train", kinds == "predicted"
        self._count_savings(is_live, tokens, kinds)
        is_known = np.array([draw.position in self._read for draw in draws]) & (rollouts.routes != "unscored")
        if groups := np.flatnonzero(is_known & (is_chosen | (kinds == "fresh"))).tolist():
            states, scores = zip(*(self._read[draws[group].position] for group in groups), strict=True)
            # Where only step rewards differ, the std is 0 and there is signal all the same.
            std = np.fmax(moments(rollouts.total)[2], self._settings.min_group_std or 1e-6)
            self._predictor.learn(np.stack(states), np.array(scores), (is_live * std)[groups])
        self._unreported.update(groups=len(draws), chosen=int(is_chosen.sum()))
        self._seconds += time.perf_counter() - start

    def report(self) -> tuple[RoutingEvidence, dict[str, float]]:
        evidence, metrics = super().report()
        predictor, spent, saved = self._predictor, self._totals["spent"], self._totals["saved"]
        metrics |= {
            "routing/predicted_share": self._unreported["chosen"] / max(self._unreported["groups"], 1),
            "routing/prediction_seconds": self._seconds,
            "tokens/saved": saved,
        }
        self._unreported, self._seconds = Counter(), 0.0
        is_used = predictor.is_trusted and self._reader.error is None
        live = float(self._recent_uniform[:, 0].mean()) if len(self._recent_uniform) else 0.0
        prediction = Prediction(is_used, predictor.groups, live, 1 + saved / max(spent, 1), self._reader.error)
        return replace(evidence, prediction=prediction), metrics

    def state_dict(self) -> dict[str, Any]:
        own = {"uniform_balance": self._uniform.balance, "uniform": self._recent_uniform, "totals": dict(self._totals)}
        return super().state_dict() | {"prediction": own | self._predictor.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if own := state.get("prediction"):
            self._predictor.load_state_dict(own)
            self._uniform.balance, self._recent_uniform = own["uniform_balance"], own["uniform"]
            self._totals = Counter(own["totals"])

    def _from_dataset(self, count: int) -> list[Draw]:
        self._read = {}
        uniform = count
        if self._predictor.is_trusted and self._reader.error is None:
            self._uniform.per_step = UNIFORM_SHARE * count
            self._uniform.renew()
            uniform = int(self._uniform.balance)
        draws = super()._from_dataset(uniform)
        candidates: list[int] = []
        rows = self._walk(counts_as_sample=False) if uniform < count else iter(())
        while len(candidates) < CANDIDATES * (count - len(draws)) and (found := next(rows, None)):
            position, staged = found
            if staged:  # Its stage is easier than the prompt that would be judged.
                draws.append(self._take(position, staged))
            else:
                candidates.append(position)
        self._score([draw.position for draw in draws if draw.kind == "fresh"] + candidates)
        if self._read:
            candidates.sort(key=lambda position: -self._read[position][1])
        chosen = [self._take(position, staged=False) for position in candidates[: count - len(draws)]]
        return draws + [replace(draw, kind="predicted") if self._read else draw for draw in chosen]

    def _score(self, positions: list[int]) -> None:
        start, positions = time.perf_counter(), list(dict.fromkeys(positions))
        if positions and (states := self._reader.hidden_states([self.feed.row(at) for at in positions])) is not None:
            scores = self._reader.agreed(self._predictor.scores(states))
            self._read = dict(zip(positions, zip(states, scores.tolist(), strict=True), strict=True))
        self._seconds += time.perf_counter() - start

    def _count_savings(self, is_live: np.ndarray, tokens: np.ndarray, kinds: np.ndarray) -> None:
        """What uniform draws would have spent on as many groups with signal, less what the chosen ones did."""
        is_uniform, is_chosen = kinds == "fresh", kinds == "predicted"
        self._recent_uniform = np.vstack([self._recent_uniform, np.c_[is_live, tokens][is_uniform]])
        self._recent_uniform = self._recent_uniform[-JUDGED_GROUPS // 2 :]
        live, spent = self._recent_uniform.sum(axis=0)
        self._totals["spent"] += int(tokens[is_uniform | is_chosen].sum())
        self._totals["saved"] += round(is_live[is_chosen].sum() * spent / (live + 1) - tokens[is_chosen].sum())
