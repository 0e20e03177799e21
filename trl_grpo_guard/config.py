"""`GRPOConfig` with the guard's settings as flat fields."""

import warnings
from dataclasses import dataclass
from typing import Any

from trl import GRPOConfig

from .objective.combinations import refuse_impossible_objective
from .settings import (
    DEFAULT_KL_TARGET,
    DEFAULT_SUCCESS_THRESHOLD,
    RATIO_LEVELS,
    SHOWN_UNLESS_GIVEN,
    GuardSettings,
    refuse_rollbacks_without_checkpoints,
    setting,
)

DEFAULT_ADAPTIVE_BETA = 0.05


@dataclass
class GuardedGRPOConfig(GuardSettings, GRPOConfig):
    """Configuration of [`GuardedGRPOTrainer`]. With the defaults, the guard only watches.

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

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SHOWN_UNLESS_GIVEN:  # The same value is the user's own if they set it, now or later.
            self._unset = tuple(each for each in self._unset if each != name) + (name,) * (value is None)
            value = SHOWN_UNLESS_GIVEN[name] if value is None else value
        super().__setattr__(name, value)

    def __post_init__(self) -> None:
        self.validate()
        if self.group_routing and self.success_threshold is None:
            self.success_threshold = DEFAULT_SUCCESS_THRESHOLD
        if self.adaptive_beta:
            vars(self)["kl_target"] = self.kl_target or DEFAULT_KL_TARGET  # This does not count as giving it.
            self._start_beta_within_bounds()
        super().__post_init__()
        refuse_impossible_objective(self, self)
        refuse_rollbacks_without_checkpoints(self, self)

    def _start_beta_within_bounds(self) -> None:
        # TRL builds no reference model when beta starts at 0.
        given = self.beta
        self.beta = min(max(given or DEFAULT_ADAPTIVE_BETA, self.beta_min), self.beta_max)
        if given and self.beta != given:
            warnings.warn(
                f"beta={given} lies outside beta_min={self.beta_min} and beta_max={self.beta_max}, so the adaptive "
                f"beta starts at {self.beta}.",
                stacklevel=4,
            )
