"""The guard's own settings, apart from TRL's so that the logic can be used without importing TRL."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

RATIO_LEVELS = ("token", "sequence", "sequence_token", "turn")
CORRECTION_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
DEFAULT_SUCCESS_THRESHOLD = 0.9
DEFAULT_KL_TARGET = 0.1


def setting(default: Any, help: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


def did_you_mean(given: object, known: Sequence[str], similarity: float = 0.6) -> str:
    """A sentence to append to an error message, or nothing when no name is close."""
    matches = get_close_matches(str(given), known, n=1, cutoff=similarity)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.{did_you_mean(value, choices)}")


@dataclass
class GuardSettings:
    # Watching
    ratio_audit: bool = setting(True, "Compare the sampler's log-probs with the trainer's, token by token.")
    skip_non_finite: bool = setting(
        True, "Drop an update whose gradient is not finite, and stop if the weights are not."
    )
    max_skipped_updates: int = setting(5, "Save a checkpoint and stop after this many non-finite updates in a row.")
    stop_on: list[str] | None = setting(
        None, "Finding codes or severities that save a checkpoint and stop the run. 'warning' covers errors too."
    )
    path_steps: int = setting(50, "The longest wait, in steps, before saying that no rollout succeeds.")
    signal_steps: int = setting(100, "The longest wait, in steps, before saying that groups tie.")
    shadow_steps: int = setting(50, "Evaluate on the shadow dataset every this many steps.")
    shadow_size: int = setting(256, "Most shadow prompts in one evaluation. Each gets one rollout.")

    # Repairs that findings point to
    score_with_positions: bool = setting(
        False, "Pass position_ids when scoring, so that left padding does not move absolute positions."
    )
    disable_all_dropout: bool = setting(
        False, "Switch off all dropout, also attention dropout, which disable_dropout does not reach."
    )
    reference_from_policy: bool = setting(
        False, "Take the reference's weights from the policy as it was passed in, not from disk."
    )

    # Routing
    group_routing: bool = setting(False, "Train only on groups with signal; replay, stage or rest the other tasks.")
    min_group_std: float = setting(0.05, "Under this reward std a group holds noise, not signal.")
    success_threshold: float | None = setting(
        None,
        "A completion at or above it is correct. Routing takes 0.9 unless it is given. With routing off, give it to "
        "have the path checked.",
    )
    success_reward: str | None = setting(
        None,
        "Name of the reward function that decides success, or 'total' for the weighted sum. Routing requires it "
        "when there are several.",
    )
    task_column: str | None = setting(
        None, "Rows with one value in this column share a ledger entry. By default each distinct row is a task."
    )
    prompt_selection: str = setting(
        "ledger",
        "'ledger' passes over settled tasks and adds reviews and stages. 'uniform' takes rows as they come, and "
        "only filters and refills, as DAPO does. 'predicted' adds to the ledger: it learns which new prompts will have "
        "signal, from the policy's hidden states.",
        choices=["ledger", "uniform", "predicted"],
    )
    refill_rounds: int = setting(
        2, "Most extra generation rounds to replace routed-out groups. 0 trains on what is left."
    )
    replay_fraction: float = setting(
        0.1, "Most of a batch, on average, that goes to reviewing mastered tasks while other rows can use the room."
    )
    replay_capacity: int = setting(4096, "Most tasks that wait for a review, and most that wait to practise a stage.")
    stage_fraction: float = setting(0.5, "Most of a batch that goes to stages while unseen rows can use the room.")
    hint_column: str | None = setting(None, "Column with a reference solution, for hints when a stage stalls.")
    blocked_after: int = setting(
        12, "Tries, at most one a step, with no success and no rise in reward before a task is blocked."
    )
    ledger_capacity: int = setting(1_000_000, "Most tasks in the ledger. Past it, the oldest entries are reused.")

    # Objective
    adaptive_beta: bool = setting(False, "Steer beta toward kl_target. It starts at beta, or at 0.05 if that is 0.")
    kl_target: float | None = setting(
        None, "Mean per-token KL from the reference to aim for, 0.1 unless it is given. kl.drift is judged by it too."
    )
    beta_min: float = setting(0.01, "Lower bound of the adaptive beta.")
    beta_max: float = setting(1.0, "Upper bound of the adaptive beta.")
    kl_mode: str = setting(
        "loss",
        "'loss' adds the KL penalty to the loss. 'reward' folds it into the reward, before advantages.",
        choices=["loss", "reward"],
    )
    kl_clamp: float | None = setting(None, "Cap on one token's KL estimate. A capped token gets no KL gradient.")
    sampler_correction: str | None = setting(
        None,
        "Weight the loss by trainer / sampler, for samplers other than vLLM. The bounds are "
        "vllm_importance_sampling_clip_min and vllm_importance_sampling_clip_max.",
        choices=list(CORRECTION_MODES),
    )
    step_reward_weight: float = setting(1.0, "Weight of step advantages, which are added to outcome advantages.")

    # Saving the run
    keep_last_good: bool = setting(
        True,
        "While the run looks worse than it did, rotation spares the last checkpoint from before, if the disk has room.",
    )
    max_rollbacks: int = setting(0, "How often the run may return to that checkpoint by itself.")
    rollback_lr_factor: float = setting(0.5, "What each rollback does to the learning rate.")
    resume_learning_rate: float | None = setting(
        None, "The peak learning rate to go on with after a resume, which ignores a new learning_rate."
    )
    rollout_log_mb: float = setting(256, "Room on disk for stored rollouts, in megabytes. 0 stores none.")

    def validate(self) -> None:
        if isinstance(self.stop_on, str):
            self.stop_on = [self.stop_on]
        for item in fields(GuardSettings):
            value = getattr(self, item.name)
            if value is None and item.default is None:
                continue
            if "choices" in item.metadata:
                require_choice(item.name, value, item.metadata["choices"])
            elif item.type is bool and not isinstance(value, bool):
                raise ValueError(f"{item.name} must be true or false, not {value!r}.")
            elif item.type is int:
                _require_whole(item.name, value, least=0 if item.name in ("refill_rounds", "max_rollbacks") else 1)
            elif item.type in (float, float | None):
                _require_number(item.name, value)
        if self.beta_min > self.beta_max:
            raise ValueError(f"beta_min ({self.beta_min}) must not be above beta_max ({self.beta_max}).")


@dataclass
class RunSettings(GuardSettings):
    """The settings in force: what was not given has its default."""

    success_threshold: float = DEFAULT_SUCCESS_THRESHOLD
    kl_target: float = DEFAULT_KL_TARGET
    success_is_defined: bool = False  # Unless the user has said what counts as success, no reward scale is assumed.
    kl_target_is_meant: bool = False

    @classmethod
    def of(cls, args: object) -> "RunSettings":
        """The settings in `args`, or the defaults when it has none, as a plain `GRPOConfig`."""
        if not isinstance(args, GuardSettings):
            return cls()
        args.validate()
        given = {item.name: value for item in fields(GuardSettings) if (value := getattr(args, item.name)) is not None}
        return cls(
            **given,
            success_is_defined=args.group_routing or bool(given.keys() & {"success_threshold", "success_reward"}),
            kl_target_is_meant=args.adaptive_beta or "kl_target" in given,
        )


def refuse_rollbacks_without_checkpoints(args: Any, settings: GuardSettings) -> None:
    """`args` is a `GRPOConfig`."""
    if settings.max_rollbacks and args.save_strategy == "no":
        raise ValueError("max_rollbacks needs checkpoints to go back to. Set save_strategy='steps' and save_steps.")
    if settings.max_rollbacks and args.save_only_model:
        raise ValueError("max_rollbacks needs the optimizer in each checkpoint. Set save_only_model=False.")


def _require_whole(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _require_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    if name == "rollback_lr_factor" and not 0 < value <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, not {value}.")
    if name.endswith("_fraction") and not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value}.")
    if name in ("min_group_std", "step_reward_weight", "rollout_log_mb") and value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}.")
    if name in ("kl_target", "kl_clamp", "beta_min", "beta_max", "resume_learning_rate") and value <= 0:
        raise ValueError(f"{name} must be above 0, not {value}.")
