"""`GRPOTrainer` with the guard attached. Each override gathers, delegates to TRL and returns."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset, IterableDataset
from trl import GRPOTrainer

from ...audit.masks import validate_rollout
from ...core.checks import Check, CheckFunc
from ...core.findings import Finding
from ...core.settings import GuardSettings
from ...core.snapshot import Verdict
from ...objective.steps import StepRewardFunc
from ...reporting.files import keep_off_the_hub
from ...routing.ledger import Ledger
from ...routing.stages import StageFunc
from . import batches, seams
from .capture import SamplerCapture
from .diagnosis import Diagnosis, diagnose
from .extensions import Extensions
from .functions import as_functions
from .guard import Guard
from .isolation import swapped
from .loss import ShapedLoss
from .repairs import apply_repairs
from .scoring import with_positions
from .session import GuardCallback
from .shadow import shadow_rows
from .tape import Tape

RewardShaped = Callable[..., Any]
_TRL_SIGNATURE = inspect.signature(GRPOTrainer.__init__)


class GuardedGRPOTrainer(GRPOTrainer):
    """A drop-in [`trl.GRPOTrainer`] that audits the run. With the default settings it trains exactly as TRL does.

    It takes every argument of `GRPOTrainer`, with a [`GuardedGRPOConfig`] or a plain `GRPOConfig`, and these:

    Args:
        stage_func: Maps a row to a list of column overrides, easiest first. The row itself is the last stage.
        step_reward_funcs: Called as reward functions are, and also with `tokenizer` and `model_masks`. For each
            completion they return a list of (index of the step's last token, reward).
        shadow_dataset: Held-out prompts, never trained on.
        shadow_reward_funcs: An independent grader for them. By default, `reward_funcs`.
        behavior_funcs: Reward-shaped functions that are only watched.
        checks: Functions from a [`StepRecord`] to findings, run like the built-in checks.
    """

    _tape: Tape | None = None
    _on_logps: Callable[[torch.Tensor], None] | None = None

    def __init__(
        self,
        *trl_args: Any,
        stage_func: StageFunc | None = None,
        step_reward_funcs: StepRewardFunc | Sequence[StepRewardFunc] | None = None,
        shadow_dataset: Dataset | IterableDataset | None = None,
        shadow_reward_funcs: RewardShaped | Sequence[RewardShaped] | None = None,
        behavior_funcs: RewardShaped | Sequence[RewardShaped] | None = None,
        checks: Check | CheckFunc | Sequence[Check | CheckFunc] | None = None,
        **trl_kwargs: Any,
    ) -> None:
        seams.check_trl()
        given = _TRL_SIGNATURE.bind(self, *trl_args, **trl_kwargs).arguments
        self._settings = GuardSettings.of(given.get("args"))
        self._extensions = Extensions(
            stage_func,
            as_functions("step_reward_funcs", step_reward_funcs),
            as_functions("shadow_reward_funcs", shadow_reward_funcs),
            as_functions("behavior_funcs", behavior_funcs),
            as_functions("checks", checks),
            has_dataset=given.get("train_dataset") is not None,
        )
        if shadow_dataset is not None:
            needs_prompt = given.get("environment_factory") is None
            self._extensions.shadow_rows = shadow_rows(shadow_dataset, self._settings.shadow_size, needs_prompt)
        self._extensions.validate(given.get("args"), self._settings, given.get("train_dataset"))

        super().__init__(*trl_args, **trl_kwargs)

        seams.check_trainer(self)
        apply_repairs(self, self._settings)
        self._has_updated = False
        policy = self.model.get_base_model() if is_peft_model(self.model) else self.model
        self._capture = SamplerCapture(policy, self.args)
        self._guard = Guard(self, self._settings, self._extensions)
        self._session = GuardCallback(self._guard)
        self.add_callback(self._session)
        if "wandb" in self.args.report_to:
            from ...reporting.wandb_callback import GuardWandbCallback

            self.add_callback(GuardWandbCallback(self.callback_handler.callbacks))

    @property
    def findings(self) -> list[Finding]:
        """All that the run has found, oldest first."""
        return list(self._guard.monitor.log.findings)

    @property
    def verdict(self) -> Verdict | None:
        """The run's health after the latest step."""
        return self._session.publisher.verdict

    @property
    def ledger(self) -> Ledger | None:
        """The status of each task, when routing keeps one."""
        return self._guard.scheduler.ledger if self._guard.scheduler else None

    @property
    def stopped_by(self) -> Finding | None:
        """The finding that made the guard stop the run, if it did."""
        return self._session.stopped_by

    def diagnose(self) -> Diagnosis:
        """Run the checks on one batch, with no update. Returns a list of findings that also has a `verdict`."""
        return diagnose(self, Guard(self, self._settings, self._extensions, trains=False))

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if self._settings.adaptive_beta:
            self.beta = self.args.beta
        self._guard = Guard(self, self._settings, self._extensions)
        self._session.start_with(self._guard)
        checkpoint = self._session.resume(resume_from_checkpoint) if resume_from_checkpoint else None
        return super().train(checkpoint, *args, **kwargs)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        if self.is_world_process_zero():
            keep_off_the_hub(Path(self.args.output_dir))
        super().init_hf_repo(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        if not self._settings.group_routing:
            return super().get_train_dataloader()
        # Routing reads the rows itself. The loader only counts the steps, which therefore stay TRL's.
        with swapped(self, train_dataset=_blank_like(self.train_dataset), shuffle_dataset=False):
            return super().get_train_dataloader()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        # A run killed after its last save would otherwise take one step too many when it resumes.
        if self.state.global_step >= self.state.max_steps > 0:
            self.control.should_training_stop = True
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> batches.Batch:
        if self.model.training:
            return self._guard.generate(inputs)
        self._guard.latest_round = None  # Evaluation resets the environments of that round.
        return super()._generate_and_score_completions(inputs)

    def _roll_out(self, rows: list[dict[str, Any]], tape: Tape) -> batches.Batch:
        # Wrapped on the instance, so that the tape sees what a subclass's overrides return.
        generate, score = (
            partial(tape.generate, self._generate),
            partial(tape.score_rewards, self, self._calculate_rewards),
        )
        rollout_func = self.rollout_func and _validated(self.rollout_func)
        with swapped(self, _tape=tape, _generate=generate, _calculate_rewards=score, rollout_func=rollout_func):
            return super()._generate_and_score_completions(rows)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if self._tape is None or not self._tape.capture:
            return super()._generate_single_turn(*args, **kwargs)
        with self._capture.recording() as recorder:
            completion_ids, _, *rest = super()._generate_single_turn(*args, **kwargs)
        return completion_ids, recorder.logps(completion_ids), *rest  # TRL's tool loop joins the turns.

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Any, attention_mask: Any, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        if self._tape is not None and self._tape.skip_scoring and self._tape.is_scoring:
            return torch.zeros(len(input_ids), logits_to_keep, device=input_ids.device), None, None
        model = with_positions(model) if self._settings.score_with_positions else model
        scores = super()._get_per_token_logps_and_entropies(
            model, input_ids, attention_mask, logits_to_keep, *args, **kwargs
        )
        if self._on_logps is not None:
            self._on_logps(scores[0])
        return scores

    def _compute_loss(self, model: Any, inputs: batches.Batch) -> torch.Tensor:
        shaped = ShapedLoss(self, self._settings, inputs)
        loss = shaped.compute(super()._compute_loss, model)
        if batches.ROW in inputs:
            self._guard.tally.add_loss(inputs, shaped)
        return loss

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        save = super()._save_checkpoint
        self._session.save(Path(self._get_output_dir(trial)), lambda: save(model, trial))


def _with_trl_parameters(init: Callable[..., None]) -> inspect.Signature:
    own = inspect.signature(init)
    added = {name: item for name, item in own.parameters.items() if item.kind is item.KEYWORD_ONLY}
    return own.replace(parameters=sorted({**_TRL_SIGNATURE.parameters, **added}.values(), key=lambda item: item.kind))


# For `help()`, and for launchers that look at a trainer's signature to choose what to pass.
GuardedGRPOTrainer.__init__.__signature__ = _with_trl_parameters(GuardedGRPOTrainer.__init__)  # type: ignore[attr-defined]


def _validated(rollout_func: Callable[..., Any]) -> Callable[..., Any]:
    def roll_out(prompts: list[Any], trainer: Any) -> Any:
        count = len(prompts)
        validate_rollout(output := rollout_func(prompts, trainer), count)
        return output

    return roll_out


def _blank_rows() -> Iterator[dict[str, str]]:
    return ({"prompt": ""} for _ in itertools.count())


def _blank_like(dataset: Dataset | IterableDataset) -> Dataset | IterableDataset:
    if isinstance(dataset, IterableDataset):
        return IterableDataset.from_generator(_blank_rows)
    return Dataset.from_dict({"prompt": [""] * len(dataset)})
