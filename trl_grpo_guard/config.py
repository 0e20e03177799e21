"""`GRPOConfig` with the guard's settings as flat fields."""

import warnings
from dataclasses import dataclass
from typing import Any

from trl import GRPOConfig

from .monitor.upgrades import upgraded_config
from .objective.loss import refuse_impossible_objective
from .settings import RATIO_LEVELS, GuardSettings, refuse_rollbacks_without_checkpoints, setting

DEFAULT_ADAPTIVE_BETA = 0.05


class DefaultNumber(float):
    """A default that TRL needs to see as a number. Its type goes along through `replace`, copies and pickles."""


class DefaultText(str):
    """The same for a text."""


def is_given(value: object) -> bool:
    """Whether the user chose this value of a `GuardedGRPOConfig`."""
    return value is not None and not isinstance(value, DefaultNumber | DefaultText)


@dataclass
class GuardedGRPOConfig(GuardSettings, GRPOConfig):
    """Configuration of [`GuardedGRPOTrainer`]. With the defaults, a run with no fault trains as in stock TRL.

    It has every field of [`trl.GRPOConfig`], and those of `GuardSettings`.
    """

    importance_sampling_level: str = setting(
        "token",
        "What one ratio covers: a 'token', the 'sequence' (GSPO), the sequence with per-token gradients "
        "('sequence_token'), or a 'turn', which is an unbroken run of the model's tokens.",
        choices=list(RATIO_LEVELS),
    )
    beta: float = setting(
        None, "The KL coefficient. Unless it is given, it is 0 as in TRL, or 0.05 where routing has stages or hints."
    )

    def __post_init__(self) -> None:
        self.validate()
        if not is_given(self.beta):
            self.beta = DefaultNumber(self._within_bounds(DEFAULT_ADAPTIVE_BETA) if self.adaptive_beta else 0.0)
        elif self.adaptive_beta:
            self._start_beta_within_bounds()

        has_metric = is_given(self.metric_for_best_model)
        if not has_metric:
            self.metric_for_best_model = None
        super().__post_init__()
        if not has_metric and self.metric_for_best_model is not None:
            self.metric_for_best_model = DefaultText(self.metric_for_best_model)

        refuse_impossible_objective(self, self)
        refuse_rollbacks_without_checkpoints(self, self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(upgraded_config(attributes, DefaultNumber))

    def to_dict(self) -> dict[str, Any]:
        """What was not given is `None`, so that a config built from the result equals this one."""
        return {name: value if is_given(value) else None for name, value in super().to_dict().items()}

    def _start_beta_within_bounds(self) -> None:
        given = self.beta
        # TRL builds no reference model when beta starts at 0.
        self.beta = self._within_bounds(given or DEFAULT_ADAPTIVE_BETA)
        if given and self.beta != given:
            warnings.warn(
                f"beta={given} lies outside beta_min={self.beta_min} and beta_max={self.beta_max}, so the adaptive "
                f"beta starts at {self.beta}.",
                stacklevel=4,
            )

    def _within_bounds(self, beta: float) -> float:
        return min(max(beta, self.beta_min), self.beta_max)
