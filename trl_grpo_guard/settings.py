"""The guard's settings. The `training_args.bin` of stored checkpoints names this module, so it must not move."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any


class _Assumed:
    """Stored checkpoints name this class for a default that the user had not given, which opens as `None`."""

    def __new__(cls, value: float) -> None:  # type: ignore[misc]
        return None


LIKELY_TYPO = 0.85  # the similarity of two codes, as difflib measures it
RATIO_LEVELS = ("token", "sequence", "sequence_token", "turn")
CORRECTION_MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
DEFAULT_SUCCESS_THRESHOLD = 0.9
DEFAULT_KL_TARGET = 0.1
DEFAULT_REFILL_ROUNDS = 2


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
    # Speed
    share_prefixes: bool = setting(
        True,
        "Compute once what the rows of a batch have in common, and skip work that adds nothing to the gradient. False "
        "gives stock TRL's weights bit for bit.",
    )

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
    signal_steps: int = setting(
        100, "The longest wait, in steps, before saying that rewards do not differ within groups."
    )
    shadow_steps: int = setting(50, "Evaluate on the shadow dataset every this many steps.")
    shadow_size: int = setting(256, "The most shadow prompts in one evaluation. Each gets one rollout.")
    swap_steps: int = setting(
        0,
        "Every this many steps, also score one batch's completions against other rows, to see whether the reward is "
        "earned. That is one more call of each reward function. 0 never does.",
    )

    # Repairs. Unless given, each is switched on when its fault is proved. False keeps stock TRL's behaviour.
    score_with_positions: bool | None = setting(
        None, "Pass position_ids when scoring, so that left padding does not move absolute positions."
    )
    disable_all_dropout: bool | None = setting(
        None, "Switch off all dropout and router jitter, also the kinds that disable_dropout does not reach."
    )
    reference_from_policy: bool | None = setting(
        None, "Take the reference's weights from the policy as it was passed in, not from disk."
    )

    # Routing
    group_routing: bool = setting(
        False, "Train only on groups whose rewards differ. Review mastered tasks, and practise unsolved ones in stages."
    )
    min_group_std: float = setting(0.05, "A group whose rewards have a smaller std than this counts as a tie.")
    success_threshold: float | None = setting(
        None,
        "A completion with this reward or more is correct. Routing takes 0.9 unless it is given. With routing off, "
        "give it to be told when no rollout succeeds.",
    )
    success_reward: str | None = setting(
        None,
        "The name of the reward function that decides success, or 'total' for the weighted sum. Routing requires it "
        "when there are several.",
    )
    task_column: str | None = setting(
        None,
        "Rows with the same value in this column are one task, for routing and for an audit. By default each distinct"
        " row is a task.",
    )
    prompt_selection: str = setting(
        "ledger",
        "How routing chooses prompts. 'ledger' passes over mastered and hopeless tasks, and adds reviews and stages. "
        "'uniform' takes rows as they come, and only filters and refills, as DAPO does.",
        choices=["ledger", "uniform"],
    )
    refill_rounds: int | None = setting(
        None,
        "The most extra rounds of generation that replace groups which were left out. 0 trains on what is left. Unless "
        "it is given, it is 0 in a run with stages or hints, and else 2.",
    )
    replay_fraction: float = setting(
        0.1,
        "The largest share of a batch, on average, that reviews mastered tasks while other rows could use the room.",
    )
    replay_capacity: int = setting(
        4096, "The most tasks that wait for a review, and the most that wait to practise a stage."
    )
    stage_fraction: float = setting(
        0.5, "The largest share of a batch that goes to stages while unseen rows could use the room."
    )
    solution_column: str | None = setting(
        None,
        "The column with a right completion. The reward is checked against it, and under routing an unsolved row is "
        "taught from it.",
    )
    hint_column: str | None = setting(
        None, "A column with a reference solution. A task that stalls gets the start of it as a hint."
    )
    blocked_after: int = setting(
        12, "Set a task aside after this many steps in which it had no success and its reward did not rise."
    )
    ledger_capacity: int = setting(
        1_000_000, "The most tasks that routing remembers. Past it, the oldest are forgotten."
    )

    # Objective
    adaptive_learning_rate: bool = setting(
        False,
        "Find the learning rate, and steer it by whether fresh batches agree with the updates. It starts at "
        "learning_rate or below, and the schedule keeps its shape.",
    )
    adaptive_beta: bool = setting(
        False, "Steer beta so that the KL stays near kl_target. It starts at beta, or at 0.05 if that is 0."
    )
    kl_target: float | None = setting(
        None,
        "The mean KL from the reference to aim for, per token. If you give it, adaptive_beta and kl.drift hold the "
        "run to it even while the reward rises. Otherwise it is 0.1, or as much as learning has needed.",
    )
    beta_min: float = setting(0.01, "The lower bound of the adaptive beta.")
    beta_max: float = setting(1.0, "The upper bound of the adaptive beta.")
    kl_mode: str = setting(
        "loss",
        "'loss' adds the KL penalty to the loss. 'reward' subtracts it from the reward, before advantages.",
        choices=["loss", "reward"],
    )
    kl_clamp: float | None = setting(None, "A cap on one token's KL estimate. A capped token gets no KL gradient.")
    sampler_correction: str | None = setting(
        None,
        "Weight the loss by trainer / sampler, in place of TRL's correction for vLLM or where there is none. The "
        "bounds are vllm_importance_sampling_clip_min and vllm_importance_sampling_clip_max.",
        choices=list(CORRECTION_MODES),
    )
    step_reward_weight: float = setting(1.0, "The weight of step advantages, which are added to outcome advantages.")

    # Saving the run
    keep_last_good: bool = setting(
        True,
        "While the run looks worse than it did, keep the last checkpoint from before, in spite of save_total_limit, "
        "if the disk has room.",
    )
    max_rollbacks: int = setting(
        0,
        "How often a run that collapses may return to the last good checkpoint by itself. Above 0, that checkpoint is"
        " kept whatever keep_last_good says.",
    )
    rollback_lr_factor: float = setting(
        0.5, "Each rollback multiplies the learning rate by this. Above 0, and at most 1."
    )
    resume_learning_rate: float | None = setting(
        None, "The peak learning rate to go on with after a resume. A resume ignores a changed learning_rate."
    )
    rollout_log_mb: float = setting(256, "Room on disk for stored rollouts, in megabytes. 0 stores none.")

    def validate(self) -> None:
        if isinstance(self.stop_on, str):
            self.stop_on = [self.stop_on]
        # Stored recipes may name this selection, which was the ledger with one more filter, and its finding.
        if isinstance(self.stop_on, list) and "routing.unpredictable" in self.stop_on:
            self.stop_on = [name for name in self.stop_on if name != "routing.unpredictable"]
        if self.prompt_selection == "predicted":
            self.prompt_selection = "ledger"
        for item in fields(GuardSettings):
            value = getattr(self, item.name)
            if value is None and item.default is None:
                continue
            if "choices" in item.metadata:
                require_choice(item.name, value, item.metadata["choices"])
            elif item.type in (bool, bool | None) and not isinstance(value, bool):
                raise ValueError(f"{item.name} must be true or false, not {value!r}.")
            elif item.type in (int, int | None):
                _require_whole(
                    item.name, value, least=0 if item.name in ("refill_rounds", "max_rollbacks", "swap_steps") else 1
                )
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
    refill_rounds: int = DEFAULT_REFILL_ROUNDS
    beta_is_chosen: bool = False  # by the guard, for stages
    best_metric_is_chosen: bool = False  # by the guard, in place of the loss

    @classmethod
    def of(cls, args: object) -> "RunSettings":
        """The settings in `args`, or the defaults when it has none, as a plain `GRPOConfig`."""
        if not isinstance(args, GuardSettings):
            return cls()
        args.validate()
        values = {item.name: getattr(args, item.name) for item in fields(GuardSettings)}
        given = {name: value for name, value in values.items() if value is not None}
        return cls(
            **given,
            success_is_defined=args.group_routing or bool(given.keys() & {"success_threshold", "success_reward"}),
            kl_target_is_meant="kl_target" in given,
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
